"""Strings for PromQL and LogQL, which both read Go's syntax."""

import json
import re
from collections.abc import Iterable

_REGEX_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(label: str, values: Iterable[str]) -> str:
    """A matcher for exactly these values."""
    names = sorted(values)
    if len(names) == 1:
        return f"{label}={quoted(names[0])}"
    return f"{label}=~{quoted(alternatives(names))}"


def alternatives(values: Iterable[str]) -> str:
    """A regular expression for exactly these texts."""
    return "|".join(_REGEX_SPECIAL.sub(r"\\\g<0>", value) for value in values)
