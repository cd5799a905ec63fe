"""What one place says about the settings, and the secrets that it points at."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opsagent.errors import UsageError
from opsagent.settings.files import Variable, expanded, read_text

# Ways to give one secret. A stronger layer's way replaces a weaker layer's.
ALTERNATIVES = (("token", "token_file", "token_env"), ("password", "password_env"))

Table = dict[str, Any]
Key = tuple[str, ...]


@dataclass(frozen=True)
class Layer:
    values: Table = field(default_factory=dict, repr=False)
    places: dict[Key, str] = field(default_factory=dict)

    def source(self, name: str) -> Table:
        table = self.values.get(name)
        return table if isinstance(table, dict) else {}


def merged(layers: Iterable[Layer], servers: Iterable[str]) -> Layer:
    """The weakest comes first."""
    result = Layer()
    for layer in layers:
        for name in servers:
            for ways in ALTERNATIVES:
                if layer.source(name).keys() & ways:
                    for way in ways:
                        result.source(name).pop(way, None)
        _update(result.values, layer.values)
        result.places.update(layer.places)
    return result


def _update(table: Table, stronger: Table) -> None:
    for key, value in stronger.items():
        if isinstance(value, dict):
            if not isinstance(table.get(key), dict):
                table[key] = {}
            _update(table[key], value)
        else:
            table[key] = value


def secret_names(layers: Iterable[Layer], servers: Sequence[str]) -> set[str]:
    """The variables that are said to hold a secret."""
    return {
        str(value).upper()
        for layer in layers
        for source in servers
        for key, value in layer.source(source).items()
        if key.endswith("_env")
    }


def fetch_secrets(settings: Layer, source: str, variables: Mapping[str, Variable]) -> None:
    table = settings.source(source)
    if not table.get("url"):
        return
    for ways in ALTERNATIVES:
        secret, given = ways[0], [way for way in ways if table.get(way)]
        if not given or given == [secret]:
            continue
        way = given[-1]
        place = settings.places.get((source, way), "the settings")
        if len(given) > 1:
            raise UsageError(f"{source} has both {' and '.join(given)} ({place}).", "Keep one.")
        setting, pointer = f"{source}.{way} ({place})", str(table[way])
        if way.endswith("_file"):
            table[secret] = read_token(pointer, setting)
        else:
            table[secret] = _from_variable(pointer, setting, variables)


def read_token(name: str, setting: str) -> str:
    path = expanded(name)
    try:
        token = read_text(path).strip()
    except UsageError as error:
        # The name of a file that is not there may be the token itself, put here by mistake.
        shown = str(path) if os.path.lexists(path) else "the token's file"
        fix = f"Check {setting}. In config.toml, a relative path starts at that file's folder."
        raise UsageError(error.problem.replace(str(path), shown, 1), fix) from None
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError(f"{path} must hold a token on one line.", f"Check {setting}.")
    return token


def _from_variable(name: str, setting: str, variables: Mapping[str, Variable]) -> str:
    if (variable := variables.get(name.upper())) and variable.value:
        return variable.value
    # Anything else may be the secret itself, put here by mistake.
    shown = name if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)*", name) else "a variable"
    raise UsageError(
        f"{setting} names {shown}, which is not set.", "Set it in the environment or in .env."
    )
