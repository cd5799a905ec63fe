"""Turns the environment and .env into layers, and reports misspelt names."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import get_origin

from opsagent.errors import UsageError
from opsagent.settings.files import UNDECODED, Variable
from opsagent.settings.layers import Key, Layer
from opsagent.settings.schema import Keys
from opsagent.settings.tables import Schema

_PREFIX = "OPSAGENT_"
# Kubernetes sets these for every Service whose name starts with "opsagent".
_INJECTED = re.compile(r"_PORT(_|$)|_SERVICE_HOST$")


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
