"""Asks Alertmanager what fires."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from opsagent.domain.events import Context
from opsagent.domain.evidence import ListedAlert
from opsagent.http.client import JsonApi
from opsagent.settings.connections import ServerSettings
from opsagent.sources.alerts.entries import read_entry, state_of, texts_in
from opsagent.sources.alerts.listing import AlertFilter, listed_alert


class Alertmanager:
    def __init__(self, settings: ServerSettings, mask: Callable[[str], str]) -> None:
        self._mask = lru_cache(None)(mask)
        self._by_tenant = {
            tenant: JsonApi("Alertmanager", settings.model_copy(update={"tenant": tenant}), mask)
            for tenant in settings.tenants or ("",)
        }
        self.name = mask(next(iter(self._by_tenant.values())).name)

    def alerts(
        self, now: float, context: Context, narrowing: AlertFilter, own_labels: Sequence[str] = ()
    ) -> list[ListedAlert]:
        """Silenced and inhibited ones too. Raises `SourceError`."""
        found = []
        for tenant, api in self._by_tenant.items():
            entries = api.get("/api/v2/alerts", {}, context)
            whose = {"tenant": tenant} if len(self._by_tenant) > 1 else {}
            with api.reading():
                if not isinstance(entries, list):
                    raise TypeError
                for entry in entries:
                    if narrowing.admits(labels := texts_in(entry, "labels") | whose):
                        alert = read_entry(entry | {"labels": labels}, self._mask, now)
                        found.append(listed_alert(alert, labels, own_labels, state_of(entry)))
        return found
