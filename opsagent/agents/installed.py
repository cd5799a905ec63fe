"""Imports the agents: those of installed packages, built-in ones too, and those of --plugin."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from inspect import isabstract
from pathlib import Path
from types import ModuleType

from pydantic import BaseModel

from opsagent.agents.base import Agent
from opsagent.agents.patience import PluginError, call_with_timeout
from opsagent.agents.roster import PluginEntry, PluginSet
from opsagent.errors import UsageError
from opsagent.sources.protocols import Record

GROUP = "opsagent.workers"
_MAX_IMPORT_SECONDS = 10.0
_ID = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_TABLE = re.compile(r"[a-z][a-z0-9_]*")


def load_plugins(files: Sequence[Path] = (), timeout: float | None = None) -> PluginSet:
    points = sorted(filter(_is_installed, entry_points(group=GROUP)), key=_precedence)
    if not points:
        raise UsageError("No workers are registered.", "Install opsagent with pip, pipx or uv.")
    roster = PluginSet(min(_MAX_IMPORT_SECONDS, timeout if timeout and timeout > 0 else 60))
    for point in points:
        origin = f"{point.dist.name} {point.dist.version}" if point.dist else point.module
        _enrol(roster, PluginEntry(point.name, origin), partial(_of_package, point))
    for path in dict.fromkeys(files):
        _enrol(roster, PluginEntry(path.name, str(path), asked=True), _of_file(path))
    return roster


def _is_installed(point: EntryPoint) -> bool:
    """`python -c` and the prompt search the current folder too, which nobody asked for."""
    home = Path(str(point.dist.locate_file(""))).resolve() if point.dist else None
    try:
        return home != Path.cwd().resolve() or home == Path(__file__).resolve().parents[2]
    except OSError:  # the current folder was removed
        return True


def _precedence(point: EntryPoint) -> tuple[bool, bool, str]:
    """Who comes first keeps a contested id."""
    ours = bool(point.dist and point.dist.name == "opsagent")
    return not ours, not point.module.startswith("opsagent."), point.name


def _enrol(roster: PluginSet, member: PluginEntry, load: Callable[[], list[object]]) -> None:
    try:
        classes = call_with_timeout("import", lambda: list(map(_checked, load())), roster.patience)
    except (PluginError, UsageError) as error:
        roster.turn_away(member, str(error))
    else:
        for agent in classes:
            roster.admit(PluginEntry(agent.id, member.origin, agent, member.asked))


def _of_package(point: EntryPoint) -> list[object]:
    return [point.load()]


def _of_file(path: Path) -> Callable[[], list[object]]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.", "--plugin takes a Python file."
        ) from error

    def load() -> list[object]:
        # A name of its own, or a file called json.py would replace that module.
        module = ModuleType(f"opsagent_plugin_file_{abs(hash(path.resolve()))}")
        module.__file__, sys.modules[module.__name__] = str(path), module
        exec(compile(source, path, "exec"), vars(module))
        own = [
            one
            for one in vars(module).values()
            if isinstance(one, type) and issubclass(one, Agent)
            if one.__module__ == module.__name__
        ]
        if not own:
            raise PluginError("It defines no subclass of opsagent.plugin.Agent.")
        return list(dict.fromkeys([one for one in own if not isabstract(one)] or own))

    return load


def _checked(agent: object) -> type[Agent]:
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise PluginError("Its entry point is no subclass of opsagent.plugin.Agent.")
    name = agent.__name__
    if isabstract(agent):
        raise PluginError(f"{name} has no sweep method.")
    id_, description = getattr(agent, "id", None), getattr(agent, "description", None)
    if not (isinstance(id_, str) and _ID.fullmatch(id_) and len(id_) <= 40):
        raise PluginError(f"{name} needs a short id in lower case, such as 'cache-agent'.")
    if not (isinstance(description, str) and description.strip()):
        raise PluginError(f"{name} needs a description.")
    if not issubclass(agent.record, Record):
        raise PluginError(f"The record of {name} is no subclass of opsagent.plugin.Record.")
    if agent.skills is not None and not Path(agent.skills).is_dir():
        raise PluginError(f"The skills of {name} are not in a folder: {agent.skills}.")
    for table, model in agent.settings.items():
        if not (_TABLE.fullmatch(table) and issubclass(model, BaseModel)):
            raise PluginError(f"The settings of {name} must map lower-case names to models.")
        if any(field.is_required() for field in model.model_fields.values()):
            raise PluginError(f"Each setting in the table {table} needs a default.")
        model()  # a fault in the model must be this plugin's, and not end the run later
    return agent
