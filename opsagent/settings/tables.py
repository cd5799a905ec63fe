"""All the keys that a run knows: its own, and the tables that plugins declare."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import BaseModel

from opsagent.settings.destinations import DESTINATIONS
from opsagent.settings.grafana import GrafanaSettings
from opsagent.settings.schema import KEYS, Keys, keys_of
from opsagent.settings.server import ServerSettings
from opsagent.settings.serving import ServeSettings

SOURCES = ("prometheus", "loki")
_BY_CONTEXT = (
    *SOURCES,
    "aliases",
    "calls",
    "catalogue",
    "thresholds",
    "timezone",
    "runbooks",
    "escalation",
)
# Not fields of `Settings`, so that a run that sets none of them does not build their validators.
OCCASIONAL: dict[str, type[BaseModel]] = {
    "alertmanager": ServerSettings,
    "grafana": GrafanaSettings,
    "server": ServeSettings,
    **DESTINATIONS,
}


@dataclass(frozen=True)
class Schema:
    of_plugins: Mapping[str, type[BaseModel]] = field(default_factory=dict)
    lenient: bool = False  # passes over tables and variables that it does not know

    @staticmethod
    def reserves(table: str, model: type[BaseModel]) -> bool:
        if table == "grafana":  # it holds changes too
            return model is not ServerSettings
        return table in (*KEYS, *OCCASIONAL, "contexts", "file", "tables", "home", "debug")

    @cached_property
    def tables(self) -> dict[str, type[BaseModel]]:
        return {**self.of_plugins, **OCCASIONAL}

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
