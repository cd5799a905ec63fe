"""Reads the settings. A flag beats the environment, which beats .env, which beats the TOML file."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError

from opsagent.errors import UsageError
from opsagent.settings.connections import DESTINATIONS
from opsagent.settings.files import (
    UNDECODED,
    Variable,
    expand_home,
    read_dotenv,
    read_toml,
    toml_path,
)
from opsagent.settings.layers import Key, Layer, Table, fetch_secrets, merge_layers, secret_names
from opsagent.settings.schema import LAZY_TABLES, Keys, Schema, Settings

_PREFIX = "OPSAGENT_"
# Kubernetes sets these for every Service whose name starts with "opsagent".
_KUBERNETES_VARIABLE = re.compile(r"_PORT(_|$)|_SERVICE_HOST$")

_KEY_PART = re.compile(r"""["']([^"']*)["']|([^\s."']+)""")

# A context inherits only these keys of a source. The others are addresses and credentials.
_INHERITED_KEYS = ("service_label", "max_in_flight", "scan_budget")
# The keys that a context may set for a destination that it shares with the top level.
_TICKET_KEYS = ("project", "issue_type", "fields")

_FLAGS = {
    ("prometheus", "url"): "--prometheus",
    ("loki", "url"): "--loki",
    ("alertmanager", "url"): "--alertmanager",
    ("timeout",): "--timeout",
}

_TableModel = TypeVar("_TableModel", bound=BaseModel)


class _TomlFile:
    """The TOML file as a top-level layer, and a layer for each context."""

    def __init__(self, path: Path, schema: Schema) -> None:
        self.path, self.schema = path, schema
        table, text = read_toml(path)
        self._lines = _key_lines(text)
        self.layer = self._layer(table, schema.keys | {"contexts": dict}, ())
        contexts = self._table(self.layer.values.pop("contexts", {}), ("contexts",))
        self.contexts = {
            name: self._layer(inner, schema.context_keys, ("contexts", name))
            for name, inner in contexts.items()
        }

    def _layer(self, table: object, known: Keys, under: Key) -> Layer:
        layer = Layer()
        for written, value in self._table(table, under).items():
            key, place = _normalize_key(written), self._place((*under, written))
            if key not in known:
                may_be_plugins = isinstance(value, dict) and "loki" in known
                if may_be_plugins and self.schema.lenient:
                    continue
                near = ", ".join(get_close_matches(key, known) or known)
                hint = " If a plugin defines it, install that or pass --plugin." * may_be_plugins
                raise UsageError(f"{place} has an unknown key, {written!r}.", f"Try: {near}.{hint}")
            if key in layer.values:
                raise UsageError(f"{place} sets {key} a second time.", "Keep one spelling.")
            if isinstance(known[key], dict):
                inner = self._layer(value, known[key], (*under, key))
                layer.places.update({(key, *rest): at for rest, at in inner.places.items()})
                value = inner.values
            elif known[key] in (Path, Path | None) and isinstance(value, str):
                value = self.path.parent / expand_home(value) if value else None
            elif known[key] == tuple[Path, ...]:
                value = self._paths(value)
            layer.values[key], layer.places[key,] = value, place
        return layer

    def _paths(self, value: object) -> list[object]:
        """Resolve one path, or a list of them, against the file's folder."""
        paths = [path for path in (value if isinstance(value, list) else [value]) if path != ""]
        folder = self.path.parent
        return [folder / expand_home(path) if isinstance(path, str) else path for path in paths]

    def _table(self, value: object, key: Key) -> Table:
        if not isinstance(value, dict):
            name = ".".join(key)
            raise UsageError(
                f"{self._place(key)}: {name} must be a table.", f"Put its keys under [{name}]."
            )
        return value

    def _place(self, key: Key) -> str:
        # A key inside an inline table is on that table's line.
        for length in range(len(key), 0, -1):
            if line := self._lines.get(tuple(map(_normalize_key, key[:length]))):
                return f"{self.path}, line {line}"
        return str(self.path)


def load_settings(
    flags: dict[str, Any], context: str | None = None, schema: Schema | None = None
) -> Settings:
    """Merge and validate the settings. `flags` has the shape of the TOML file."""
    schema = schema or Schema()
    dotenv, environment = read_dotenv(), _read_environment()
    toml = _TomlFile(toml_path(dotenv), schema)
    stronger = [*(_variable_layer(v, schema) for v in (dotenv, environment)), _flag_layer(flags)]
    named = secret_names([toml.layer, *toml.contexts.values(), *stronger], schema.servers)
    _check_dotenv(dotenv, named, schema)
    _check_environment(environment, named, schema)
    defaults = Layer({"skills": toml.path.with_name("skills")})
    settings = merge_layers([defaults, *_with_context(toml, stronger, context)], schema.servers)
    given = dotenv | {name: variable for name, variable in environment.items() if variable.value}
    for source in schema.servers:
        fetch_secrets(settings, source, given)

    def checked(model: type[_TableModel], values: object, under: Key = ()) -> _TableModel:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            raise _invalid_setting_error(error, under, settings, toml) from None

    tables = {
        name: checked(model, values, (name,))
        if (values := settings.values.get(name, {})) != {} or name not in LAZY_TABLES
        else model.model_construct()
        for name, model in schema.tables.items()
    }
    loaded = checked(Settings, settings.values | {"file": toml.path, "tables": tables})
    for source in schema.servers:
        if loaded.context and toml.contexts[loaded.context].source(source).get("url"):
            server: Any = tables.get(source) or getattr(loaded, source)
            server.note_context(loaded.context)
    return loaded


def _variable_for(key: Key) -> str:
    name = "_".join(key).upper()
    return name if name.startswith("OPENAI_") else _PREFIX + name


def _walk_keys(keys: Keys, under: Key = ()) -> Iterator[tuple[Key, bool]]:
    """Yield each key, a table before its contents, and whether its variable holds JSON."""
    for name, kind in keys.items():
        origin: object = get_origin(kind)
        yield (*under, name), isinstance(kind, dict) or origin in (dict, tuple, list)
        if isinstance(kind, dict):
            yield from _walk_keys(kind, (*under, name))


def known_variables(schema: Schema) -> set[str]:
    others = {"OPSAGENT_HOME", "OPSAGENT_DEBUG"}
    return others | {_variable_for(key) for key, _ in _walk_keys(schema.keys)}


def _read_environment() -> dict[str, Variable]:
    return {name.upper(): Variable(value, "the environment") for name, value in os.environ.items()}


def _variable_layer(variables: Mapping[str, Variable], schema: Schema) -> Layer:
    layer = Layer()
    for key, is_json in _walk_keys(schema.keys):
        name = _variable_for(key)
        if (variable := variables.get(name)) and variable.value:
            value: object = variable.value
            if key == ("runbooks",) and not variable.value.startswith('["'):
                value = [path for path in variable.value.split(os.pathsep) if path]
            elif is_json:
                value = _parse_json(name, variable.value, variable.place, schema)
            table = layer.values
            for outer in key[:-1]:
                if not isinstance(table.get(outer), dict):
                    table[outer] = {}
                table = table[outer]
            table[key[-1]] = value
            layer.places[key] = variable.place
    return layer


def _check_dotenv(
    variables: Mapping[str, Variable], secret_names: Collection[str], schema: Schema
) -> None:
    known = known_variables(schema)
    for name, (value, place) in variables.items():
        if name in known or name in secret_names:
            if value is None and name.startswith(_PREFIX):
                raise UsageError(
                    f"{place} does not set {name}.", f"Write {name}=value, and close any quote."
                )
            if value and UNDECODED.search(value):
                raise UsageError(f"{place} is not UTF-8.", "Save the file as UTF-8.")
        elif _has_our_prefix(name, known) and not schema.lenient:
            raise _unknown_key_error(name, place, _nearest(name, known, 0))


def _check_environment(
    variables: Mapping[str, Variable], secret_names: Collection[str], schema: Schema
) -> None:
    """Reject only near misses of our variables, as other programs use the environment too."""
    known = known_variables(schema)
    for name, (value, place) in variables.items():
        valid = name in known or name in secret_names or _KUBERNETES_VARIABLE.search(name)
        if value and name.startswith(_PREFIX) and not (valid or schema.lenient):
            near = _nearest(name, known, 0.85)
            if near and not name.startswith(f"{near}_"):
                raise _unknown_key_error(name, place.capitalize(), near)


def _has_our_prefix(name: str, known: set[str]) -> bool:
    if name.replace("-", "_").startswith(_PREFIX):
        return True
    rests = (variable.removeprefix(_PREFIX) for variable in known)
    starts = [name.removesuffix(rest) for rest in rests if name.endswith(rest)]
    return bool(get_close_matches(_PREFIX, starts, cutoff=0.85))


def _nearest(name: str, known: set[str], cutoff: float) -> str:
    # The shared prefix would make every name look close.
    names = {variable.removeprefix(_PREFIX): variable for variable in known}
    near = get_close_matches(name.removeprefix(_PREFIX), names, 1, cutoff)
    return names[near[0]] if near else ""


def _unknown_key_error(name: str, place: str, near: str) -> UsageError:
    # A line with the wrong separator would otherwise show its value.
    shown = re.split(r"[^\w-]", name)[0]
    return UsageError(f"{place} has an unknown key, {shown}.", f"Did you mean {near}=…?")


def _parse_json(name: str, text: str, place: str, schema: Schema) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        fix = "A list or a table is written as JSON there."
        if f"{name}_URL" in known_variables(schema) and not text.lstrip().startswith("{"):
            fix = f"Did you mean {name}_URL?"
        raise UsageError(f"Cannot read {name} in {place}.", fix) from None


def _normalize_key(key: str) -> str:
    return key.lower().replace("-", "_")


def _key_lines(text: str) -> dict[Key, int]:
    """Find each key's line number for error messages, as `tomllib` keeps no positions."""
    lines: dict[Key, int] = {}
    section: Key = ()
    for number, line in enumerate(text.split("\n"), 1):
        if match := re.match(r"\s*(?:\[+([^\]]+)\]|([^=#]+)=)", line):
            parts = _KEY_PART.findall(match[1] or match[2])
            key = tuple(_normalize_key(quoted or bare) for quoted, bare in parts)
            section, key = (key, key) if match[1] else (section, section + key)
            for length in range(len(key)):
                lines.setdefault(key[: length + 1], number)
    return lines


def _with_context(toml: _TomlFile, stronger: list[Layer], asked: str | None) -> list[Layer]:
    """Return all layers, weakest first, so that no server gets another context's credentials.

    `stronger` holds the layers of .env, the environment and the flags.
    """
    layers = [toml.layer, *stronger]
    naming = [rank for rank, layer in enumerate(layers) if layer.values.get("context")]
    if asked is None and not naming:
        return layers
    rank = len(layers) - 2 if asked is not None else naming[-1]
    name = _find_context(toml, str(layers[rank].values["context"]) if asked is None else asked)
    context = toml.contexts[name]
    for source in toml.schema.servers:
        if source in DESTINATIONS and not _url(context, source):
            _share_destination(source, context, layers[: rank + 1])
            continue
        # Only a layer stronger than the one that chose the context can move a source elsewhere.
        context_url, above = _url(context, source), layers[rank + 1 :]
        urls = [url for layer in above if (url := _url(layer, source))]
        moved = urls and urls[-1] != context_url
        for layer in [context, *layers[: rank + 1]] if moved else layers:
            table = layer.source(source)
            layer.values[source] = {key: table[key] for key in _INHERITED_KEYS if key in table}
    return [toml.layer, context, *stronger, Layer({"context": name})]


def _share_destination(destination: str, context: Layer, weaker: list[Layer]) -> None:
    """Let a context use the top-level destination, with the top-level credentials only."""
    table = context.source(destination)
    overrides = context.values[destination] = {k: table[k] for k in _TICKET_KEYS if k in table}
    for layer in weaker:
        for key in overrides:
            layer.source(destination).pop(key, None)


def _url(layer: Layer, source: str) -> str:
    return str(layer.source(source).get("url") or "").strip().rstrip("/")


def _find_context(toml: _TomlFile, name: str) -> str:
    if name in toml.contexts:
        return name
    alike = [known for known in toml.contexts if known.casefold() == name.casefold()]
    if len(alike) == 1:
        return alike[0]
    near = ", ".join(get_close_matches(name, toml.contexts) or toml.contexts)
    raise UsageError(
        f"{toml.path} has no context {name!r}.",
        f"Try: {near}." if near else "Add a [contexts.NAME.prometheus] table with a url.",
    )


def _flag_layer(flags: dict[str, Any]) -> Layer:
    layer = Layer(dict(flags))
    for key, flag in _FLAGS.items():
        if key[-1] in (layer.source(key[0]) if len(key) > 1 else flags):
            layer.places[key] = flag
    return layer


def _invalid_setting_error(
    error: ValidationError, under: Key, settings: Layer, toml: _TomlFile
) -> UsageError:
    """Describe a validation error without the value, which may be a credential."""
    first = error.errors()[0]
    whole = (*under, *map(str, first["loc"]))
    key = whole[: 2 if isinstance(toml.schema.keys.get(whole[0]), dict) else 1]
    # A whole header, value and all, may have been written as its name.
    shown = ".".join(key if "headers" in key else whole)
    place = settings.places.get(key) or settings.places.get(key[:1])
    flag = f"{_FLAGS[key]}, " if key in _FLAGS else ""
    reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return UsageError(
        f"The setting {shown} is wrong: {reason}{f' ({place})' if place else ''}.",
        f"Check {flag}{_variable_for(key)}, and {toml.path}.",
    )
