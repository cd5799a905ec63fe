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
    escaped = (_REGEX_SPECIAL.sub(r"\\\g<0>", name) for name in names)
    return f"{label}=~{quoted('|'.join(escaped))}"
