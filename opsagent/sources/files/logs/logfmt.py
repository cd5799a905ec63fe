"""Finds fields in logfmt lines, never inside a quoted message."""

import re
from collections.abc import Sequence

from opsagent.sources.files.logs.records import SERVICE_KEYS, TIME_KEYS

OPENING = re.compile(r"[\w.@]++=", re.ASCII)
_PAIR = r'[^ "\n]*+(?:"(?:[^"\\\n]++|\\.)*+")?+ '


class Field:
    def __init__(self, keys: Sequence[str], flags: str = "") -> None:
        self._keys = [f"{key}=" for key in keys] if not flags else ["="]
        key = f"(?{flags}:{'|'.join(map(re.escape, keys))})"
        value = r'"?+((?<=")[^"\n]*+|[^ \t\n]*+)'
        self._pattern = re.compile(
            rf"^(?:(?={OPENING.pattern})(?:{_PAIR})*?{key}={value})?.*", re.ASCII | re.MULTILINE
        )

    def of_each(self, text: str) -> list[str]:
        """Its value in each line of the text; empty where a line has none."""
        if any(key in text for key in self._keys):
            return self._pattern.findall(text)
        return [""] * (text.count("\n") + 1)


TIME, SERVICE, NAMESPACE = Field(TIME_KEYS[:6], "i"), Field(SERVICE_KEYS), Field(["namespace"])
