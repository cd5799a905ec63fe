"""The `requests` session through which one task asks one server."""

from typing import Any

import requests

from opsagent.domain.events import Context
from opsagent.sources.http.bodies import parse_answer
from opsagent.sources.http.endpoint import HttpClient
from opsagent.sources.http.exchange import RequestSender

# Enough to hide latency, and few enough to spare a server that is having a bad night.
PARALLEL_QUERIES = 4


class TaskSession(requests.Session):
    """Returns only successful JSON answers; anything else is a `SourceError`.

    It sends nothing itself, because prometheus-api-client changes the session that it is given:
    it mounts an adapter that retries past any deadline.
    """

    def __init__(self, server: HttpClient, context: Context) -> None:
        super().__init__()
        self._server, self._context = server, context
        self._exchange = RequestSender(server, context.deadline)

    def request(self, method: Any, url: Any, *args: Any, **kwargs: Any) -> requests.Response:
        params = kwargs.get("params") or {}
        shown = " ".join(f"{name}={value}" for name, value in params.items())
        query = f"{url.removeprefix(self._server.address)} {shown}"
        with self._context.querying(self._server.name, query) as size:
            reply = self._exchange.ask(url, params)
            size["bytes"] = len(reply.body)
            return _ParsedResponse(parse_answer(reply, self._server, self._context))


class _ParsedResponse(requests.Response):
    """A response whose JSON has been parsed already."""

    def __init__(self, payload: dict[str, Any]) -> None:
        super().__init__()
        self.status_code = requests.codes.ok
        self._payload = payload

    def json(self, **kwargs: Any) -> Any:
        return self._payload
