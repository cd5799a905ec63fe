"""Turns the TOML file into layers, and reports keys that are not ours."""

import re
from difflib import get_close_matches
from pathlib import Path

from opsagent.errors import UsageError
from opsagent.settings.files import expanded, read_toml
from opsagent.settings.layers import Key, Layer, Table
from opsagent.settings.schema import Keys
from opsagent.settings.tables import Schema

_KEY_PART = re.compile(r"""["']([^"']*)["']|([^\s."']+)""")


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
