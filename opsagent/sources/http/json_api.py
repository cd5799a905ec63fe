"""Any JSON API, with the retries, limits, credentials and messages that Prometheus and Loki get."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urlencode

from opsagent.domain.events import Context
from opsagent.settings.connections import ServerSettings
from opsagent.sources.http.bodies import parse_json
from opsagent.sources.http.endpoint import HttpClient
from opsagent.sources.http.exchange import RequestSender


class JsonApi:
    def __init__(self, product: str, settings: ServerSettings, mask: Callable[[str], str]) -> None:
        self._server = HttpClient(product, settings, mask)
        self.name, self.address = self._server.name, self._server.address

    def url(self, path: str, params: Mapping[str, Any]) -> str:
        """With no credentials in it, for a report to quote."""
        return f"{self.address}{path}?{urlencode(params, doseq=True)}".removesuffix("?")

    def get(self, path: str, params: Mapping[str, Any], context: Context) -> Any:
        """Raises `SourceError` for anything but JSON with status 200."""
        shown = self.url(path, params).removeprefix(self.address)
        with context.querying(self.name, shown) as size:
            reply = RequestSender(self._server, context.deadline).ask(
                self.address + path, dict(params)
            )
            size["bytes"] = len(reply.body)
            return parse_json(reply, self._server)

    def reading(self) -> AbstractContextManager[None]:
        """Around code that takes an answer apart: JSON of another shape becomes a `SourceError`."""
        return self._server.faults.reading()
