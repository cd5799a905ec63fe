"""What one place says about the settings, and how a stronger place overrides a weaker one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Table = dict[str, Any]
Key = tuple[str, ...]

# Ways to give one secret. A stronger layer's way replaces a weaker layer's.
ALTERNATIVES = (("token", "token_file", "token_env"), ("password", "password_env"))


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
