"""The exceptions that opsagent raises. Each has a problem and a fix, and maps to an exit code."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

_MODULES = {
    "server": ("fastapi", "prometheus_client", "uvicorn"),
    "otel": ("opentelemetry.sdk", "opentelemetry.exporter.otlp"),
}


class OpsagentError(Exception):
    """Something that the user can act on: what went wrong and where, then the fix."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem = problem
        self.fix = fix


class UsageError(OpsagentError):
    """A wrong flag, setting, question or input file."""


class NoSourceError(UsageError):
    """Nothing is configured to read from."""


class SourceError(OpsagentError):
    """A server could not be reached, or its answer was unusable."""


class NoWindowError(OpsagentError):
    """A source failed while it was asked when the window starts, so nothing can be judged."""


class QueryRefusedError(SourceError):
    """A working server turned down one query; others may still succeed."""

    def __init__(self, problem: str, fix: str = "", said: str = "") -> None:
        super().__init__(problem, fix)
        self.said = said  # the server's own words, masked


class OutOfTimeError(OpsagentError):
    """A deadline passed, or the work was cancelled."""


class PlanError(OpsagentError):
    """A plan that no repair can make runnable."""


class ModelError(OpsagentError):
    """A model call failed, or its answer was unusable. Rules stand in."""


class ModelDownError(ModelError):
    """The model will not answer anything else in this run either."""


class ToolRefusedError(OpsagentError):
    """A model's tool call was turned down, in words that it can act on."""


class OutputError(OpsagentError):
    """A report was made but could not be written."""


def is_installed(extra: str) -> bool:
    try:
        return all(map(find_spec, _MODULES[extra]))
    except ModuleNotFoundError:  # the parent of a dotted name
        return False


def install_command(extra: str) -> str:
    """It names the extra's packages: on an index, the name opsagent may be a stranger's."""
    from importlib.metadata import distribution

    ours = distribution("opsagent")
    needs = (one.partition(";") for one in ours.requires or ())
    packages = [
        name.strip() for name, _, when in needs if extra in when.replace("'", '"').split('"')
    ]
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return shlex.join(["pipx", "inject", Path(sys.prefix).name, *packages])
    if (ours.read_text("INSTALLER") or "").strip() == "uv":
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])
