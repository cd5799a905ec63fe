"""One server's address, credentials and connections, shared by every task."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import requests

from opsagent.settings.connections import ServerSettings
from opsagent.sources.http.abortable import AbortableAdapter
from opsagent.sources.http.faults import ErrorMessages
from opsagent.sources.http.gate import ConcurrencyLimit
from opsagent.sources.http.tls import tls_options
from opsagent.version import __version__


@dataclass
class ServerQuirks:
    """What earlier requests showed. A lost update costs one request, so there is no lock."""

    refused_url_length: float = math.inf
    retries_help: bool = True  # false from a query that failed every attempt to the next answer


class HttpClient:
    def __init__(self, product: str, settings: ServerSettings, mask: Callable[[str], str]) -> None:
        self.address = settings.address
        self.name = f"{product} at {self.address}"
        self.faults = ErrorMessages(product, self.name, mask, settings.context)
        self.adapter = AbortableAdapter(pool_maxsize=settings.max_in_flight)
        self.gate, self.large_answers = (
            ConcurrencyLimit(settings.max_in_flight),
            ConcurrencyLimit(1),
        )
        self.lessons = ServerQuirks()
        self.mask = mask
        self._tls, self._proxy = tls_options(product, settings), settings.proxy
        self._headers = {"user-agent": f"opsagent/{__version__}", "accept": "application/json"}
        self._headers |= {k.lower(): v.get_secret_value() for k, v in settings.headers.items()}
        if settings.tenant:
            self._headers["x-scope-orgid"] = settings.tenant
        if settings.authorization:
            self._headers["authorization"] = settings.authorization

    def for_tenant(self, tenant: str) -> "HttpClient":
        """The same server, connections and cap, asked on behalf of one of several tenants."""
        twin = copy.copy(self)
        twin._headers = self._headers | {"x-scope-orgid": tenant}
        return twin

    def sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update(self._headers)
        return request

    def request_options(self) -> dict[str, Any]:
        # Made anew each time, as `requests` adds the environment's proxies to it.
        proxies = dict.fromkeys(("http", "https"), self._proxy) if self._proxy else {}
        return self._tls | {"proxies": proxies}
