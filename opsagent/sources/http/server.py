"""One server's address and credentials, and sessions that keep to a task's deadline."""

import copy
import json
from base64 import b64encode
from collections.abc import Callable
from typing import Any

import requests
from requests.adapters import BaseAdapter

from opsagent import __version__
from opsagent.domain.context import Context
from opsagent.domain.errors import SourceError
from opsagent.domain.text import one_line
from opsagent.settings import ServerSettings
from opsagent.sources.http.abortable import AbortableAdapter, cut_when_cancelled
from opsagent.sources.http.faults import Faults

MOST_BODY_BYTES = 128 * 1024 * 1024
# Enough to hide latency, and few enough to spare a server that is having a bad night.
PARALLEL_QUERIES = 4
_CONNECT_SECONDS = 10.0


class Server:
    def __init__(self, product: str, settings: ServerSettings, mask: Callable[[str], str]) -> None:
        self.address = settings.address
        self.name = f"{product} at {self.address}"
        self.faults = Faults(product, self.name, mask)
        self.adapter = AbortableAdapter()
        self.mask = mask
        self._headers = {"User-Agent": f"opsagent/{__version__}", "Accept": "application/json"}
        if settings.tenant:
            self._headers["X-Scope-OrgID"] = settings.tenant
        if settings.token:
            self._headers["Authorization"] = f"Bearer {settings.token.get_secret_value()}"
        elif settings.login:
            login = ":".join(settings.login).encode(errors="surrogateescape")
            self._headers["Authorization"] = f"Basic {b64encode(login).decode()}"

    def for_tenant(self, tenant: str) -> "Server":
        """The same server and connections, asked on behalf of one of several tenants."""
        twin = copy.copy(self)
        twin._headers = self._headers | {"X-Scope-OrgID": tenant}
        return twin

    def sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update(self._headers)
        return request


class TaskSession(requests.Session):
    """Returns only successful JSON answers; anything else is a `SourceError`."""

    def __init__(self, server: Server, context: Context) -> None:
        super().__init__()
        self._server, self._context = server, context
        self.auth = server.sign  # as `auth`, so that ~/.netrc cannot replace the credentials

    def get_adapter(self, url: str) -> BaseAdapter:
        # prometheus-api-client mounts an adapter of its own, which retries past any deadline.
        return self._server.adapter

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Never follows a redirect, so credentials go to the configured address alone."""

    def request(self, method: Any, url: Any, *args: Any, **kwargs: Any) -> requests.Response:
        params = " ".join(f"{name}={value}" for name, value in (kwargs.get("params") or {}).items())
        query = f"{url.removeprefix(self._server.address)} {params}"
        with self._context.querying(self._server.name, query) as size:
            body = self._fetch(method, url, kwargs)
            size["bytes"] = len(body)
            return _Answer(self._payload(body))

    def _fetch(self, method: str, url: str, kwargs: dict[str, Any]) -> bytes:
        server, deadline = self._server, self._context.deadline
        # The extra second lets the scheduler, which knows the task, be the one to call time.
        patience = deadline.remaining + 1
        kwargs |= {"stream": True, "timeout": (min(_CONNECT_SECONDS, patience), patience)}
        try:
            with cut_when_cancelled(deadline), super().request(method, url, **kwargs) as raw:
                body = self._body(raw)
        except (OSError, ValueError) as error:
            deadline.check()
            raise server.faults.unreachable(error) from error
        deadline.check()
        if raw.status_code != requests.codes.ok:
            raise server.faults.refused(raw, body)
        return body

    def _body(self, response: requests.Response) -> bytes:
        body = bytearray()
        for chunk in response.iter_content(256 * 1024):
            self._context.deadline.check()
            body += chunk
            if len(body) > MOST_BODY_BYTES:
                raise SourceError(
                    f"{self._server.name} sent over {MOST_BODY_BYTES >> 20} MiB in one answer.",
                    "Ask about a shorter window.",
                )
        return bytes(body)

    def _payload(self, body: bytes) -> dict[str, Any]:
        try:
            payload = json.loads(body.decode(errors="replace"))
        except (ValueError, RecursionError):
            payload = None
        if not isinstance(payload, dict) or payload.get("status") != "success":
            raise self._server.faults.not_an_answer(body)
        for warning in payload.get("warnings") or ():
            text = one_line(self._server.mask(str(warning)), 200)
            # PromQL's own remarks on a query do not mean that data is missing.
            if not text.startswith("PromQL "):
                self._context.note_gap(
                    f"{self._server.name} gave a partial answer: {text}", partial=True
                )
        # Empty results come with no "data" at all from some servers.
        return {"data": None} | payload


class _Answer(requests.Response):
    """A response whose JSON has been parsed already."""

    def __init__(self, payload: dict[str, Any]) -> None:
        super().__init__()
        self.status_code = requests.codes.ok
        self._payload = payload

    def json(self, **kwargs: Any) -> Any:
        return self._payload
