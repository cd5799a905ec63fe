"""Finds fields in logfmt lines, never inside a quoted message."""

import re
from collections.abc import Sequence

from opsagent.sources.files.logs.records import SERVICE_KEYS, TIME_KEYS

OPENING = re.compile(r"[\w.@]++=", re.ASCII)
_PAIR = r'[^ "\n]*+(?: |"(?:[^"\\\n]++|\\.)*+" )'


class Field:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [f"{key}=" for key in keys]
        key = f"(?:{'|'.join(map(re.escape, keys))})"
        value = r'"?+((?<=")[^"\n]*+|[^ \t\n]*+)'
        self._pattern = re.compile(
            rf"(?:(?={OPENING.pattern})(?:{_PAIR})*?{key}={value}|).*+\n", re.ASCII
        )

    def of_each(self, text: str) -> list[str]:
        """Its value in each line of the text; empty where a line has none."""
        if any(key in text for key in self._keys):
            return self._pattern.findall(text + "\n")
        return [""] * (text.count("\n") + 1)


TIME = Field([form(key) for form in (str, str.title, str.upper) for key in TIME_KEYS[:6]])
SERVICE, NAMESPACE = Field(SERVICE_KEYS), Field(["namespace"])
