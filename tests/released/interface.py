"""The names that programs can be written against, read from the running product."""

import inspect
import re

from typer.main import get_group

import opsagent
import opsagent.plugin
from opsagent.agents.registry import load_plugins
from opsagent.cli.console import Exit
from opsagent.cli.eval import When
from opsagent.cli.history import SavedVerdict
from opsagent.cli.main import app, build_command
from opsagent.cli.options import FailOn, Format, PublishTo
from opsagent.demo.menu import MENU
from opsagent.domain.answer import Answer
from opsagent.domain.report import DryRun, Report
from opsagent.settings.loading import known_variables
from tests.released.documents import documents
from tests.support.served import served

_VALUES = {
    "--format": Format,
    "--fail-on": FailOn,
    "--publish": PublishTo,
    "--scenario": MENU,
    "--verdict": SavedVerdict,
    "--when": When,
}


def current():
    """Each part of the interface, with its names."""
    with served("--demo") as server:
        openapi, metrics = server.get("/openapi.json").json(), server.get("/metrics").text
    parts = {
        **dict(_commands(get_group(app), "opsagent")),
        "exit codes": {str(code.value) for code in Exit},
        **{f"values of {flag}": set(map(str, words)) for flag, words in _VALUES.items()},
        "variables": known_variables(load_plugins().schema()),
        "metrics": set(re.findall(r"^# TYPE (opsagent_\w+)", metrics, re.MULTILINE)),
        "python opsagent": set(opsagent.__all__),
        "python opsagent.investigate": set(inspect.signature(opsagent.investigate).parameters),
        "python opsagent.plugin": set(opsagent.plugin.__all__),
        **dict(_routes(openapi)),
        **dict(documents()),
    }
    for document in (Report, DryRun, Answer):
        schema = document.model_json_schema(mode="serialization")
        parts[f"json {document.__name__}"] = set(_fields(schema, schema["$defs"]))
    return parts


def _commands(command, name):
    yield name, {flag for one in command.params for flag in one.opts if flag.startswith("-")}
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(build_command(word) if name == "opsagent" else inner, f"{name} {word}")


def _routes(openapi):
    def fields(message, path):
        schema = message.get("content", {}).get("application/json", {}).get("schema", {})
        return _fields(schema, openapi["components"]["schemas"], path)

    for path, methods in openapi["paths"].items():
        for method, route in methods.items():
            names = {
                f"?{one['name']}" for one in route.get("parameters", ()) if one["in"] == "query"
            }
            names.update(fields(route.get("requestBody", {}), "request"))
            for status, answer in route["responses"].items():
                if status.endswith("XX"):  # the same on every route
                    yield "json of a refusal", set(fields(answer, ""))
                else:
                    names.update([status, *fields(answer, status)])
            yield f"{method.upper()} {path}", names


def _fields(schema, definitions, path=""):
    """Paths and fixed values. A document within another is listed only on its own."""
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        if name in ("Report", "Answer"):
            yield f"{path}:{name}"
            return
        schema = definitions[name]
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from _fields(inner, definitions, path)
    for key, inner in schema.get("properties", {}).items():
        yield (below := f"{path}.{key}".lstrip("."))
        yield from _fields(inner, definitions, below)
