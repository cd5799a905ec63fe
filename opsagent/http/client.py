"""The HTTP client for every server: credentials, retries, redirects and size limits."""

import copy
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode, urljoin, urlsplit

import requests
from requests.adapters import BaseAdapter
from urllib3.exceptions import HTTPError

from opsagent.domain.events import Context
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.http.errors import MAX_ERROR_BYTES, ErrorMessages, HttpReply, was_dropped
from opsagent.http.transport import (
    AbortableAdapter,
    ConcurrencyLimit,
    cut_when_cancelled,
    tls_options,
)
from opsagent.settings.connections import ServerSettings
from opsagent.util.concurrency import Deadline, asked_wait, backoff, within
from opsagent.util.units import duration
from opsagent.version import __version__

MAX_BODY_BYTES = 40 * 1024 * 1024
# Past this, a server's answers are read one at a time.
_LARGE_BYTES = 8 * 1024 * 1024
# Parsed, JSON takes 3 to 30 times its size, so the size alone is no bound.
_MAX_PARSED_BYTES = 128 * 1024 * 1024
_PARSED_COST = {b"[": 80, b"{": 190, b",": 55}
_MAX_WARNINGS = 5

# Well inside the ten seconds of scoping, so that a dead server is named as such.
CONNECT_SECONDS = 4.0
FIRST_WAIT_SECONDS = 0.4
_RETRIES, _RETRIES_WHEN_BUSY, _MAX_REDIRECTS = 2, 3, 4
_POST_REFUSALS = (403, 404, 405, 413, 414, 431, 501)

# Enough to hide latency, and few enough to spare a server that is having a bad night.
PARALLEL_QUERIES = 4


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


def read_body(response: requests.Response, server: HttpClient, deadline: Deadline) -> bytes:
    """The limits count bytes after decompression, which urllib3 does a chunk at a time."""
    body, large = bytearray(), False
    with ExitStack() as turn:
        for chunk in response.iter_content(MAX_ERROR_BYTES):
            deadline.check()
            body += chunk
            if response.status_code != requests.codes.ok and len(body) >= MAX_ERROR_BYTES:
                break
            if len(body) > MAX_BODY_BYTES:
                body.clear()  # the traceback would keep it alive
                raise server.faults.too_large(f"over {MAX_BODY_BYTES >> 20} MiB")
            if len(body) > _LARGE_BYTES and not large:
                turn.enter_context(server.large_answers.entered(deadline))
                large = True
        return bytes(body)


def parse_json(reply: HttpReply, server: HttpClient) -> Any:
    if (
        sum(reply.body.count(mark) * cost for mark, cost in _PARSED_COST.items())
        > _MAX_PARSED_BYTES
    ):
        raise server.faults.too_large("more values than fit in memory")
    try:
        return json.loads(reply.body.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        raise server.faults.not_json(reply) from None


def parse_answer(reply: HttpReply, server: HttpClient, context: Context) -> dict[str, Any]:
    """In the envelope of Prometheus, which Loki uses too."""
    payload = parse_json(reply, server)
    if not isinstance(payload, dict) or payload.get("status") != "success":
        raise server.faults.not_an_answer(reply)
    for reason in _why_partial(payload)[:_MAX_WARNINGS]:
        text = f"{server.name} gave a partial answer: {server.faults.quote(reason)}"
        context.note_gap(text, partial=True)
    # Empty results come with no "data" at all from some servers.
    return {"data": None} | payload


def _why_partial(payload: dict[str, Any]) -> list[str]:
    warnings = payload.get("warnings") or []
    texts = map(str, warnings if isinstance(warnings, list) else [warnings])
    # PromQL's own remarks on a query do not mean that data is missing.
    reasons = [text for text in texts if not text.startswith("PromQL ")]
    if payload.get("isPartial") is True:
        reasons.append("some of its storage nodes did not answer (isPartial)")
    return reasons


Params = dict[str, Any]


class RequestSender(requests.Session):
    def __init__(self, server: HttpClient, deadline: Deadline) -> None:
        super().__init__()
        self._server, self._deadline = server, deadline
        self.auth = server.sign  # as `auth`, so that ~/.netrc cannot replace the credentials

    def get_adapter(self, url: str) -> BaseAdapter:
        return self._server.adapter

    def get_redirect_target(self, resp: requests.Response) -> None:
        """`requests` would follow to any host, and take the extra headers along."""

    def ask(self, url: str, params: Params) -> HttpReply:
        """Returns only a 200."""
        reply = self._get_or_post(url, params)
        if reply.status != requests.codes.ok:
            raise self._server.faults.refused(reply)
        return reply

    def _get_or_post(self, url: str, params: Params) -> HttpReply:
        lessons, length = self._server.lessons, len(url) + len(urlencode(params, doseq=True))
        get_only = "/label/" in url and url.endswith("/values")
        if get_only or length < lessons.refused_url_length:
            reply = self._retrying("GET", url, params)
            if get_only or not reply.url_too_long:
                return reply
            lessons.refused_url_length = min(lessons.refused_url_length, length)
        reply = self._retrying("POST", url, params)
        if reply.status in _POST_REFUSALS:
            raise self._server.faults.too_long(reply)
        return reply

    def _retrying(self, method: str, url: str, params: Params) -> HttpReply:
        server, retries = self._server, 0
        while True:
            try:
                reply = self._attempt(method, url, params)
            except (OSError, ValueError, HTTPError) as error:
                self._deadline.check()
                # A server may close an idle connection just as we reuse it.
                if retries or not was_dropped(error):
                    raise server.faults.unreachable(error) from error
            else:
                if not (reply.may_pass and self._waited(reply, retries)):
                    return reply
            retries += 1

    def _waited(self, reply: HttpReply, retries: int) -> bool:
        lessons, busy = self._server.lessons, reply.status == requests.codes.too_many_requests
        if retries >= (_RETRIES_WHEN_BUSY if busy else _RETRIES):
            lessons.retries_help = False
            return False
        asked, left = asked_wait(reply.retry_after), self._deadline.remaining
        if asked and asked >= left:
            raise self._server.faults.too_late(reply, asked)
        wait = backoff(retries, FIRST_WAIT_SECONDS, asked)
        if wait >= left or not (retries or lessons.retries_help):
            return False
        self._deadline.sleep(wait)
        return True

    def _attempt(self, method: str, url: str, params: Params) -> HttpReply:
        gate = self._server.gate
        with gate.entered(self._deadline):
            reply = self._following(method, url, params)
            if reply.status == requests.codes.too_many_requests:
                gate.narrow()
            elif reply.status == requests.codes.ok:
                gate.note_answer()
                self._server.lessons.retries_help = True
            return reply

    def _following(self, method: str, url: str, params: Params) -> HttpReply:
        reply = self._send(method, url, params)
        for _ in range(_MAX_REDIRECTS):
            if not (target := reply.location and _safe_target(url, reply.location)):
                break
            # A GET's parameters are in the new address.
            moved = self._send(method, target, params if method == "POST" else {})
            url, reply = target, replace(moved, redirected_to=reply.location)
        return reply

    def _send(self, method: str, url: str, params: Params) -> HttpReply:
        server, deadline = self._server, self._deadline
        # The extra second lets the scheduler, which knows the task, be the one to call time.
        patience = deadline.remaining + 1
        options: dict[str, Any] = server.request_options() | {
            "data" if method == "POST" else "params": params,
            "stream": True,
            "timeout": (min(CONNECT_SECONDS, patience), patience),
        }
        with cut_when_cancelled(deadline), self.request(method, url, **options) as raw:
            body = read_body(raw, server, deadline)
        deadline.check()
        location = raw.headers["location"] if raw.is_redirect else ""
        return HttpReply(raw.status_code, body, raw.headers.get("retry-after", ""), location)


def _safe_target(url: str, location: str) -> str | None:
    try:
        old, new = urlsplit(url), urlsplit(urljoin(url, location))
        usual = 443 if old.scheme == "https" else 80
        same = (old.scheme, old.port or usual) == (new.scheme, new.port or usual)
        port = f":{new.port}" if new.port else ""
    except ValueError:
        return None
    if old.hostname != new.hostname or not (same or (old.scheme, new.scheme) == ("http", "https")):
        return None
    # Rebuilt from our own host name, since parsers disagree about where an odd address leads.
    host = f"[{old.hostname}]" if ":" in (old.hostname or "") else old.hostname
    return new._replace(netloc=f"{host}{port}").geturl()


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


class NoAnswerError(SourceError):
    def __init__(self, problem: str, fix: str, *, was_sent: bool) -> None:
        super().__init__(problem, fix)
        self.was_sent = was_sent  # so the server may have acted on it


class _Body:
    """Knows whether it was ever asked for, which happens only once there is a connection."""

    def __init__(self, payload: object) -> None:
        self._data, self.was_read = json.dumps(payload, default=str).encode(), False

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[bytes]:
        self.was_read = True
        yield self._data


def post_once(
    server: HttpClient, url: str, payload: object, headers: Mapping[str, str], seconds: float
) -> HttpReply:
    """Returns an answer of any status, and raises `NoAnswerError` where there is none."""
    body, deadline = _Body(payload), Deadline(seconds)

    def post() -> HttpReply:
        options: dict[str, Any] = server.request_options() | {
            "data": body,
            "headers": {"content-type": "application/json", **headers},
            "stream": True,
            "timeout": (CONNECT_SECONDS, seconds + 1),
        }
        # A connection that is reused may have been dropped, which would look like a lost answer.
        with (
            closing(server.adapter),
            cut_when_cancelled(deadline),
            RequestSender(server, deadline).post(url, **options) as raw,
        ):
            said = read_body(raw, server, deadline)
        location = raw.headers["location"] if raw.is_redirect else ""
        wait = raw.headers.get("retry-after", "")
        return HttpReply(raw.status_code, said, wait, location, headers=raw.headers)

    try:
        return within(deadline, post)
    except OutOfTimeError:
        failure = SourceError(f"{server.name} did not answer within {duration(seconds)}.")
    except SourceError as too_large:
        failure = SourceError(too_large.problem)
    except (OSError, ValueError, HTTPError) as error:
        failure = server.faults.unreachable(error)
    # With no cause attached, since `requests` puts the whole address into its errors.
    raise NoAnswerError(failure.problem, failure.fix, was_sent=body.was_read)
