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
from opsagent.settings.files import UNDECODED, Variable, expanded, read_dotenv, read_toml, toml_path
from opsagent.settings.layers import Key, Layer, Table, fetch_secrets, merged, secret_names
from opsagent.settings.schema import OCCASIONAL, Keys, Schema, Settings

_PREFIX = "OPSAGENT_"
# Kubernetes sets these for every Service whose name starts with "opsagent".
_INJECTED = re.compile(r"_PORT(_|$)|_SERVICE_HOST$")

_KEY_PART = re.compile(r"""["']([^"']*)["']|([^\s."']+)""")

# All else about a source says where it is or who we are.
_INHERITED = ("service_label", "max_in_flight", "scan_budget")
# What a context may say about a destination whose address is not its own.
_ABOUT_THE_TICKET = ("project", "issue_type", "fields")

_FLAGS = {
    ("prometheus", "url"): "--prometheus",
    ("loki", "url"): "--loki",
    ("alertmanager", "url"): "--alertmanager",
    ("timeout",): "--timeout",
}


def variable_for(key: Key) -> str:
    name = "_".join(key).upper()
    return name if name.startswith("OPENAI_") else _PREFIX + name


def _walk(keys: Keys, under: Key = ()) -> Iterator[tuple[Key, bool]]:
    """Each key, a table before its own, and whether its variable holds JSON."""
    for name, kind in keys.items():
        origin: object = get_origin(kind)
        yield (*under, name), isinstance(kind, dict) or origin in (dict, tuple, list)
        if isinstance(kind, dict):
            yield from _walk(kind, (*under, name))


def _known(schema: Schema) -> set[str]:
    others = {"OPSAGENT_HOME", "OPSAGENT_DEBUG"}
    return others | {variable_for(key) for key, _ in _walk(schema.keys)}


def read_environment() -> dict[str, Variable]:
    return {name.upper(): Variable(value, "the environment") for name, value in os.environ.items()}


def layer_of(variables: Mapping[str, Variable], schema: Schema) -> Layer:
    layer = Layer()
    for key, is_json in _walk(schema.keys):
        name = variable_for(key)
        if (variable := variables.get(name)) and variable.value:
            value: object = variable.value
            if key == ("runbooks",) and not variable.value.startswith('["'):
                value = [path for path in variable.value.split(os.pathsep) if path]
            elif is_json:
                value = _json(name, variable.value, variable.place, schema)
            table = layer.values
            for outer in key[:-1]:
                if not isinstance(table.get(outer), dict):
                    table[outer] = {}
                table = table[outer]
            table[key[-1]] = value
            layer.places[key] = variable.place
    return layer


def check_dotenv(
    variables: Mapping[str, Variable], secret_names: Collection[str], schema: Schema
) -> None:
    known = _known(schema)
    for name, (value, place) in variables.items():
        if name in known or name in secret_names:
            if value is None and name.startswith(_PREFIX):
                raise UsageError(
                    f"{place} does not set {name}.", f"Write {name}=value, and close any quote."
                )
            if value and UNDECODED.search(value):
                raise UsageError(f"{place} is not UTF-8.", "Save the file as UTF-8.")
        elif _meant_for_us(name, known) and not schema.lenient:
            raise _unknown(name, place, _nearest(name, known, 0))


def check_environment(
    variables: Mapping[str, Variable], secret_names: Collection[str], schema: Schema
) -> None:
    """Others write to the environment too, so only a near miss counts as a mistake."""
    known = _known(schema)
    for name, (value, place) in variables.items():
        valid = name in known or name in secret_names or _INJECTED.search(name)
        if value and name.startswith(_PREFIX) and not (valid or schema.lenient):
            near = _nearest(name, known, 0.85)
            if near and not name.startswith(f"{near}_"):
                raise _unknown(name, place.capitalize(), near)


def _meant_for_us(name: str, known: set[str]) -> bool:
    if name.replace("-", "_").startswith(_PREFIX):
        return True
    rests = (one.removeprefix(_PREFIX) for one in known)
    starts = [name.removesuffix(rest) for rest in rests if name.endswith(rest)]
    return bool(get_close_matches(_PREFIX, starts, cutoff=0.85))


def _nearest(name: str, known: set[str], cutoff: float) -> str:
    # The shared prefix would make every name look close.
    names = {one.removeprefix(_PREFIX): one for one in known}
    near = get_close_matches(name.removeprefix(_PREFIX), names, 1, cutoff)
    return names[near[0]] if near else ""


def _unknown(name: str, place: str, near: str) -> UsageError:
    # A line with the wrong separator would otherwise show its value.
    shown = re.split(r"[^\w-]", name)[0]
    return UsageError(f"{place} has an unknown key, {shown}.", f"Did you mean {near}=…?")


def _json(name: str, text: str, place: str, schema: Schema) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        fix = "A list or a table is written as JSON there."
        if f"{name}_URL" in _known(schema) and not text.lstrip().startswith("{"):
            fix = f"Did you mean {name}_URL?"
        raise UsageError(f"Cannot read {name} in {place}.", fix) from None


class TomlFile:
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
            key, place = _plain(written), self._place((*under, written))
            if key not in known:
                may_be_plugins = isinstance(value, dict) and "loki" in known
                if may_be_plugins and self.schema.lenient:
                    continue
                near = ", ".join(get_close_matches(key, known) or known)
                hint = " If it is a plugin's, install that or give --plugin." * may_be_plugins
                raise UsageError(f"{place} has an unknown key, {written!r}.", f"Try: {near}.{hint}")
            if key in layer.values:
                raise UsageError(f"{place} sets {key} a second time.", "Keep one spelling.")
            if isinstance(known[key], dict):
                inner = self._layer(value, known[key], (*under, key))
                layer.places.update({(key, *rest): at for rest, at in inner.places.items()})
                value = inner.values
            elif known[key] in (Path, Path | None) and isinstance(value, str):
                value = self.path.parent / expanded(value) if value else None
            elif known[key] == tuple[Path, ...]:
                value = self._paths(value)
            layer.values[key], layer.places[key,] = value, place
        return layer

    def _paths(self, value: object) -> list[object]:
        """One path, or a list of them."""
        given = [one for one in (value if isinstance(value, list) else [value]) if one != ""]
        return [self.path.parent / expanded(one) if isinstance(one, str) else one for one in given]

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
            if line := self._lines.get(tuple(map(_plain, key[:length]))):
                return f"{self.path}, line {line}"
        return str(self.path)


def _plain(key: str) -> str:
    return key.lower().replace("-", "_")


def _key_lines(text: str) -> dict[Key, int]:
    """`tomllib` keeps no positions. These serve only in messages."""
    lines: dict[Key, int] = {}
    section: Key = ()
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.match(r"\s*(?:\[+([^\]]+)\]|([^=#]+)=)", line):
            parts = _KEY_PART.findall(found[1] or found[2])
            key = tuple(_plain(quoted or bare) for quoted, bare in parts)
            section, key = (key, key) if found[1] else (section, section + key)
            for length in range(len(key)):
                lines.setdefault(key[: length + 1], number)
    return lines


def with_context(toml: TomlFile, stronger: list[Layer], asked: str | None) -> list[Layer]:
    """`stronger` is .env, the environment and the flags. The result has the weakest first."""
    layers = [toml.layer, *stronger]
    naming = [rank for rank, layer in enumerate(layers) if layer.values.get("context")]
    if asked is None and not naming:
        return layers
    rank = len(layers) - 2 if asked is not None else naming[-1]
    name = _find(toml, str(layers[rank].values["context"]) if asked is None else asked)
    context = toml.contexts[name]
    for source in toml.schema.servers:
        if source in DESTINATIONS and not _url(context, source):
            _share(source, context, layers[: rank + 1])
            continue
        # Only a layer stronger than the one that chose the context can move a source elsewhere.
        own, above = _url(context, source), layers[rank + 1 :]
        urls = [url for layer in above if (url := _url(layer, source))]
        moved = urls and urls[-1] != own
        for layer in [context, *layers[: rank + 1]] if moved else layers:
            table = layer.source(source)
            layer.values[source] = {key: table[key] for key in _INHERITED if key in table}
    return [toml.layer, context, *stronger, Layer({"context": name})]


def _share(destination: str, context: Layer, weaker: list[Layer]) -> None:
    """The top-level destination serves the context, with its own credentials alone."""
    table = context.source(destination)
    own = context.values[destination] = {k: table[k] for k in _ABOUT_THE_TICKET if k in table}
    for layer in weaker:
        for key in own:
            layer.source(destination).pop(key, None)


def _url(layer: Layer, source: str) -> str:
    return str(layer.source(source).get("url") or "").strip().rstrip("/")


def _find(toml: TomlFile, name: str) -> str:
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


_TableModel = TypeVar("_TableModel", bound=BaseModel)


def load_settings(
    flags: dict[str, Any], context: str | None = None, schema: Schema | None = None
) -> Settings:
    """`flags` has the shape of the TOML file."""
    schema = schema or Schema()
    dotenv, environment = read_dotenv(), read_environment()
    toml = TomlFile(toml_path(dotenv), schema)
    stronger = [*(layer_of(v, schema) for v in (dotenv, environment)), _flag_layer(flags)]
    named = secret_names([toml.layer, *toml.contexts.values(), *stronger], schema.servers)
    check_dotenv(dotenv, named, schema)
    check_environment(environment, named, schema)
    defaults = Layer({"skills": toml.path.with_name("skills")})
    settings = merged([defaults, *with_context(toml, stronger, context)], schema.servers)
    given = dotenv | {name: variable for name, variable in environment.items() if variable.value}
    for source in schema.servers:
        fetch_secrets(settings, source, given)

    def checked(model: type[_TableModel], values: object, under: Key = ()) -> _TableModel:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            raise _invalid(error, under, settings, toml) from None

    tables = {
        name: checked(model, values, (name,))
        if (values := settings.values.get(name, {})) != {} or name not in OCCASIONAL
        else model.model_construct()
        for name, model in schema.tables.items()
    }
    loaded = checked(Settings, settings.values | {"file": toml.path, "tables": tables})
    for source in schema.servers:
        if loaded.context and toml.contexts[loaded.context].source(source).get("url"):
            server: Any = tables.get(source) or getattr(loaded, source)
            server.note_context(loaded.context)
    return loaded


def _flag_layer(flags: dict[str, Any]) -> Layer:
    layer = Layer(dict(flags))
    for key, flag in _FLAGS.items():
        if key[-1] in (layer.source(key[0]) if len(key) > 1 else flags):
            layer.places[key] = flag
    return layer


def _invalid(error: ValidationError, under: Key, settings: Layer, toml: TomlFile) -> UsageError:
    """Never repeats the value, which may be a credential."""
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
        f"Check {flag}{variable_for(key)}, and {toml.path}.",
    )
