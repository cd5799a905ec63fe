"""All the keys that a run knows: its own, and the tables that plugins declare."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import BaseModel

from opsagent.settings.schema import KEYS, Keys, keys_of
from opsagent.settings.server import ServerSettings

SOURCES = ("prometheus", "loki")
_BY_CONTEXT = (*SOURCES, "aliases", "calls", "catalogue", "timezone", "runbooks", "escalation")


@dataclass(frozen=True)
class Schema:
    tables: Mapping[str, type[BaseModel]] = field(default_factory=dict)
    lenient: bool = False  # passes over tables and variables that it does not know

    @staticmethod
    def reserves(table: str) -> bool:
        return table in KEYS or table in ("contexts", "file", "tables", "home", "debug", "server")

    @cached_property
    def keys(self) -> Keys:
        return KEYS | {name: keys_of(model) for name, model in self.tables.items()}

    @property
    def context_keys(self) -> Keys:
        return {key: self.keys[key] for key in (*_BY_CONTEXT, *self.tables)}

    @property
    def servers(self) -> tuple[str, ...]:
        """The tables that hold an address and its credentials."""
        more = (name for name, model in self.tables.items() if issubclass(model, ServerSettings))
        return (*SOURCES, *more)
