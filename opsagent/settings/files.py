"""Finds and reads the settings files. Shell completion imports this, so keep it light."""

import io
import os
import re
import tomllib
from collections.abc import Mapping
from json import detect_encoding
from pathlib import Path
from typing import Any, NamedTuple

from opsagent.errors import UsageError

ENV_FILE = Path(".env")
UNDECODED = re.compile("[\0\udc80-\udcff]")


class Variable(NamedTuple):
    value: str | None  # None if the line assigns nothing
    place: str


def expand_home(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - never raises, unlike Path's


def read_text(path: Path, *, optional: bool = False) -> str:
    """Read a file in any Unicode encoding. Invalid bytes stay for `UNDECODED` to find."""
    try:
        data = path.read_bytes()
        text = data.decode(detect_encoding(data), errors="surrogateescape")
    except OSError as error:
        if optional and isinstance(error, FileNotFoundError | NotADirectoryError):
            return ""
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions."
        ) from None
    except ValueError:
        raise UsageError(f"Cannot read {path}: it is not text.", "Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text).lstrip("\ufeff")


def read_dotenv() -> dict[str, Variable]:
    """Return the variables in .env by upper-case name. As in a shell, the last assignment wins."""
    if not os.path.isfile(ENV_FILE):  # noqa: PTH113 - never raises, unlike Path's
        return {}
    from dotenv.main import resolve_variables
    from dotenv.parser import parse_stream

    pairs, lines = [], {}
    for binding in parse_stream(io.StringIO(read_text(ENV_FILE))):
        text, line = binding.original
        broken = re.match(r"\s*(?:export\s+|set\s+|\$env:)?(\w+)", text) if binding.error else None
        if name := broken[1] if broken else binding.key:
            pairs.append((name, binding.value))
            lines[name] = line + text[: len(text) - len(text.lstrip())].count("\n")
    values = resolve_variables(pairs, override=True)
    return {
        name.upper(): Variable(values[name], f"{ENV_FILE}, line {lines[name]}") for name, _ in pairs
    }


def _home(dotenv: Mapping[str, Variable]) -> Path | None:
    stated = dotenv.get("OPSAGENT_HOME")
    home = os.environ.get("OPSAGENT_HOME") or (stated and stated.value)
    return expand_home(home) if home else None


def data_folder() -> Path:
    if home := _home(read_dotenv()):
        return home
    from platformdirs import user_data_path

    return user_data_path("opsagent", appauthor=False)


def cache_folder() -> Path:
    if home := _home(read_dotenv()):
        return home / "cache"
    from platformdirs import user_cache_path

    return user_cache_path("opsagent", appauthor=False)


def toml_path(dotenv: Mapping[str, Variable]) -> Path:
    if home := _home(dotenv):
        return home / "config.toml"
    from platformdirs import user_config_path

    return user_config_path("opsagent", appauthor=False) / "config.toml"


def read_toml(path: Path) -> tuple[dict[str, Any], str]:
    """Return the parsed file and its text. A missing file is empty."""
    text = read_text(path, optional=True)
    if bad := UNDECODED.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise UsageError(f"{path}, line {line} is not UTF-8.", "Save the file as UTF-8.")
    try:
        return tomllib.loads(text), text
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}.",
            "Fix that line. Put text in straight quotes, and a Windows path in single quotes.",
        ) from None


def context_names() -> list[str]:
    """Return the contexts' names for shell completion, or none if the file is broken."""
    try:
        table, _ = read_toml(toml_path(read_dotenv()))
    except UsageError:
        return []
    tables = (value for key, value in table.items() if key.lower() == "contexts")
    return sorted(name for contexts in tables if isinstance(contexts, dict) for name in contexts)
