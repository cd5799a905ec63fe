"""Merges layers of settings, and fetches the secrets that they refer to."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opsagent.errors import UsageError
from opsagent.settings.files import Variable, expand_home, read_text

# Alternative keys for one secret. Any of them in a stronger layer replaces all in a weaker one.
_SECRET_KEYS = (("token", "token_file", "token_env"), ("password", "password_env"))

Table = dict[str, Any]
Key = tuple[str, ...]


@dataclass(frozen=True)
class Layer:
    """The settings from one place, such as .env, and where each key was set."""

    values: Table = field(default_factory=dict, repr=False)
    places: dict[Key, str] = field(default_factory=dict)

    def source(self, name: str) -> Table:
        table = self.values.get(name)
        return table if isinstance(table, dict) else {}


def merge_layers(layers: Iterable[Layer], servers: Iterable[str]) -> Layer:
    """Merge layers, given from the weakest to the strongest."""
    result = Layer()
    for layer in layers:
        for name in servers:
            # A cloud's credentials are for the address that they were set with, and no other.
            old, new = (str(x.source(name).get("url") or "").rstrip("/") for x in (result, layer))
            if old and new and old != new:
                result.source(name).pop("auth", None)
            for keys in _SECRET_KEYS:
                if layer.source(name).keys() & keys:
                    for key in keys:
                        result.source(name).pop(key, None)
        _deep_update(result.values, layer.values)
        result.places.update(layer.places)
    return result


def _deep_update(table: Table, stronger: Table) -> None:
    for key, value in stronger.items():
        if isinstance(value, dict):
            if not isinstance(table.get(key), dict):
                table[key] = {}
            _deep_update(table[key], value)
        else:
            table[key] = value


def secret_names(layers: Iterable[Layer], servers: Sequence[str]) -> set[str]:
    """Return the variables that `token_env` and `password_env` settings name."""
    return {
        str(value).upper()
        for layer in layers
        for source in servers
        for key, value in layer.source(source).items()
        if key.endswith("_env")
    }


def fetch_secrets(settings: Layer, source: str, variables: Mapping[str, Variable]) -> None:
    """Fill in a server's token and password from the file or variable that holds them."""
    table = settings.source(source)
    if not table.get("url"):
        return
    for keys in _SECRET_KEYS:
        secret, given = keys[0], [key for key in keys if table.get(key)]
        if not given or given == [secret]:
            continue
        key = given[-1]
        place = settings.places.get((source, key), "the settings")
        if len(given) > 1:
            raise UsageError(f"{source} has both {' and '.join(given)} ({place}).", "Keep one.")
        setting, pointer = f"{source}.{key} ({place})", str(table[key])
        if key.endswith("_file"):
            table[secret] = read_token(pointer, setting)
        else:
            table[secret] = _from_variable(pointer, setting, variables)


def read_token(name: str, setting: str) -> str:
    path = expand_home(name)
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
