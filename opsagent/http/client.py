"""The HTTP client for every server: credentials, retries, redirects and size limits."""

import copy
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qs, urlencode, urljoin, urlsplit

import requests
from requests.adapters import BaseAdapter
from urllib3.exceptions import HTTPError

from opsagent.domain.events import Context
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.http.errors import MAX_ERROR_BYTES, ErrorMessages, HttpReply, was_dropped
from opsagent.http.transport import AbortableAdapter, ConcurrencyLimit, abort_on_cancel, tls_options
from opsagent.settings.connections import ServerSettings
from opsagent.util.concurrency import Deadline, backoff, parse_retry_after, run_with_deadline
from opsagent.util.units import duration
from opsagent.version import __version__

# Enough to hide latency, and few enough not to strain a server that is already struggling.
PARALLEL_QUERIES = 4

_MAX_BODY_BYTES = 40 * 1024 * 1024
# Answers larger than this are read one at a time from each server.
_LARGE_BODY_BYTES = 8 * 1024 * 1024
# Parsed JSON takes 3 to 30 times the memory of its text, so its punctuation gives an estimate.
_MAX_PARSED_BYTES = 128 * 1024 * 1024
_PARSED_BYTES_PER_MARK = {b"[": 80, b"{": 190, b",": 55}
_MAX_WARNINGS = 5
# With partial responses on, Thanos reports a store's limit as a warning, and leaves its data out.
_LIMIT_WARNING = re.compile(r"limit \d+ violated")

# Well under the ten seconds allowed for scoping, so that a dead server is reported as unreachable.
_CONNECT_SECONDS = 4.0
_FIRST_WAIT_SECONDS = 0.4
_MAX_RETRIES, _MAX_RETRIES_WHEN_BUSY, _MAX_REDIRECTS = 2, 3, 4
_POST_REFUSALS = (403, 404, 405, 413, 414, 431, 501)

_Params = dict[str, Any]


@dataclass
class ServerQuirks:
    """Facts learnt from earlier requests. There is no lock: a lost update costs one request."""

    refused_url_length: float = math.inf
    retries_help: bool = True  # false once a query has used up its retries, until one succeeds


class HttpClient:
    """One server's address, credentials and connections, shared by every task."""

    def __init__(self, product: str, settings: ServerSettings, mask: Callable[[str], str]) -> None:
        self.address = settings.address
        self.name = f"{product} at {self.address}"
        self.errors = ErrorMessages(product, self.name, mask, settings.context)
        self.adapter = AbortableAdapter(pool_maxsize=settings.max_in_flight)
        self.concurrency = ConcurrencyLimit(settings.max_in_flight)
        self.large_answers = ConcurrencyLimit(1)
        self.quirks = ServerQuirks()
        self.mask = mask
        self._tls, self._proxy = tls_options(product, settings), settings.proxy
        self._headers = {"user-agent": f"opsagent/{__version__}", "accept": "application/json"}
        self._headers |= {k.lower(): v.get_secret_value() for k, v in settings.headers.items()}
        if settings.tenant:
            self._headers["x-scope-orgid"] = settings.tenant
        if settings.authorization:
            self._headers["authorization"] = settings.authorization

    def for_tenant(self, tenant: str) -> "HttpClient":
        """Return a client for one tenant, with the same connections and concurrency limit."""
        client = copy.copy(self)
        client._headers = self._headers | {"x-scope-orgid": tenant}
        return client

    def add_headers(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update(self._headers)
        return request

    def request_options(self) -> dict[str, Any]:
        # A new dict each time, because `requests` adds the environment's proxies to it.
        proxies = dict.fromkeys(("http", "https"), self._proxy) if self._proxy else {}
        return self._tls | {"proxies": proxies}


class JsonApi:
    """A client for any JSON API, with the retries, limits and credentials that Prometheus gets."""

    def __init__(self, product: str, settings: ServerSettings, mask: Callable[[str], str]) -> None:
        self._server = HttpClient(product, settings, mask)
        self.name, self.address = self._server.name, self._server.address

    def url(self, path: str, params: Mapping[str, Any]) -> str:
        """Return a request's URL without credentials, for a report to quote."""
        return f"{self.address}{path}?{urlencode(params, doseq=True)}".removesuffix("?")

    def get(self, path: str, params: Mapping[str, Any], context: Context) -> Any:
        """Return the parsed answer. Anything but JSON with status 200 raises `SourceError`."""
        shown = self.url(path, params).removeprefix(self.address)
        with context.querying(self.name, shown) as size:
            sender = _RequestSender(self._server, context.deadline)
            reply = sender.fetch(self.address + path, dict(params))
            size["bytes"] = len(reply.body)
            return _parse_json(reply, self._server)

    def reading(self) -> AbstractContextManager[None]:
        """Wrap code that reads an answer, so that JSON of another shape raises `SourceError`."""
        return self._server.errors.reading()


def query_api(
    server: HttpClient, path: str, params: _Params, context: Context
) -> tuple[HttpReply, dict[str, Any]]:
    """Query Prometheus or Loki, and return the reply with its parsed JSON.

    The query is reported as an event. Anything but a successful answer raises `SourceError`.
    """
    shown = " ".join(f"{name}={value}" for name, value in params.items())
    with context.querying(server.name, f"{path} {shown}") as size:
        reply = _RequestSender(server, context.deadline).fetch(server.address + path, params)
        size["bytes"] = len(reply.body)
        return reply, _parse_envelope(reply, server, context)


class QueryAdapter(BaseAdapter):
    """A `requests` adapter that sends a library's GET requests through `query_api`.

    Only a request's path and parameters are used. The address and credentials are the server's.
    """

    def __init__(self, server: HttpClient, context: Context) -> None:
        super().__init__()
        self._server, self._context = server, context

    def send(self, request: requests.PreparedRequest, *_: Any, **__: Any) -> requests.Response:
        url = urlsplit(request.url or "")
        params = {
            name: values if name.endswith("[]") else values[0]
            for name, values in parse_qs(url.query, keep_blank_values=True).items()
        }
        reply, payload = query_api(self._server, url.path, params, self._context)
        assert reply.response is not None
        # Checking the answer has parsed it already, and `Response.json` has no cache of its own.
        reply.response.json = lambda **_: payload  # type: ignore[method-assign]
        return reply.response

    def close(self) -> None:
        """Leave the connections open, because other tasks share them."""


class NoAnswerError(SourceError):
    def __init__(self, problem: str, fix: str, *, was_sent: bool) -> None:
        super().__init__(problem, fix)
        self.was_sent = was_sent  # if so, the server may have acted on it


def post_once(
    server: HttpClient, url: str, payload: object, headers: Mapping[str, str], seconds: float
) -> HttpReply:
    """Send one POST that may change something, so it is neither retried nor redirected.

    Return the reply whatever its status, and raise `NoAnswerError` if there is none.
    """
    body, deadline = _TrackedBody(payload), Deadline(seconds)

    def post() -> HttpReply:
        options: dict[str, Any] = server.request_options() | {
            "data": body,
            "headers": {"content-type": "application/json", **headers},
            "stream": True,
            "timeout": (_CONNECT_SECONDS, seconds + 1),
        }
        # No connection is kept for reuse: a dropped one would look like a lost answer.
        with (
            closing(server.adapter),
            abort_on_cancel(deadline),
            _RequestSender(server, deadline).post(url, **options) as response,
        ):
            return _read_reply(response, server, deadline)

    try:
        return run_with_deadline(deadline, post)
    except OutOfTimeError:
        failure = SourceError(f"{server.name} did not answer within {duration(seconds)}.")
    except SourceError as error:
        failure = SourceError(error.problem)
    except (OSError, ValueError, HTTPError) as error:
        failure = server.errors.unreachable(error)
    # Raised without its cause, because `requests` puts the whole URL into its errors.
    raise NoAnswerError(failure.problem, failure.fix, was_sent=body.was_read)


class _TrackedBody:
    """A JSON request body that records whether it was read, which happens only once connected."""

    def __init__(self, payload: object) -> None:
        self._data, self.was_read = json.dumps(payload, default=str).encode(), False

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[bytes]:
        self.was_read = True
        yield self._data


class _RequestSender(requests.Session):
    """Sends one query, with the concurrency limit, retries, safe redirects and POST fallback."""

    def __init__(self, server: HttpClient, deadline: Deadline) -> None:
        super().__init__()
        self._server, self._deadline = server, deadline
        self.auth = server.add_headers  # as `auth`, so that ~/.netrc cannot replace the credentials

    def get_adapter(self, url: str) -> BaseAdapter:
        return self._server.adapter

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Stop `requests` from following redirects: it would send our headers to any host."""

    def fetch(self, url: str, params: _Params) -> HttpReply:
        """Return the reply if its status is 200, and raise `SourceError` otherwise."""
        reply = self._get_or_post(url, params)
        if reply.status != requests.codes.ok:
            raise self._server.errors.refused(reply)
        return reply

    def _get_or_post(self, url: str, params: _Params) -> HttpReply:
        quirks, length = self._server.quirks, len(url) + len(urlencode(params, doseq=True))
        get_only = "/label/" in url and url.endswith("/values")
        if get_only or length < quirks.refused_url_length:
            reply = self._send_with_retries("GET", url, params)
            if get_only or not reply.url_too_long:
                return reply
            quirks.refused_url_length = min(quirks.refused_url_length, length)
        reply = self._send_with_retries("POST", url, params)
        if reply.status in _POST_REFUSALS:
            raise self._server.errors.url_too_long(reply)
        return reply

    def _send_with_retries(self, method: str, url: str, params: _Params) -> HttpReply:
        server, retries = self._server, 0
        while True:
            try:
                reply = self._send_within_limit(method, url, params)
            except (OSError, ValueError, HTTPError) as error:
                self._deadline.check()
                # A server may close an idle connection just as we reuse it.
                if retries or not was_dropped(error):
                    raise server.errors.unreachable(error) from error
            else:
                if not (reply.is_retryable and self._wait_to_retry(reply, retries)):
                    return reply
            retries += 1

    def _wait_to_retry(self, reply: HttpReply, retries: int) -> bool:
        """Wait before a retry and return True, or return False if there should be no retry."""
        quirks, busy = self._server.quirks, reply.status == requests.codes.too_many_requests
        if retries >= (_MAX_RETRIES_WHEN_BUSY if busy else _MAX_RETRIES):
            quirks.retries_help = False
            return False
        requested, remaining = parse_retry_after(reply.retry_after), self._deadline.remaining
        if requested and requested >= remaining:
            raise self._server.errors.wait_past_deadline(reply, requested)
        wait = backoff(retries, _FIRST_WAIT_SECONDS, requested)
        if wait >= remaining or not (retries or quirks.retries_help):
            return False
        self._deadline.sleep(wait)
        return True

    def _send_within_limit(self, method: str, url: str, params: _Params) -> HttpReply:
        limit = self._server.concurrency
        with limit.slot(self._deadline):
            reply = self._follow_redirects(method, url, params)
            if reply.status == requests.codes.too_many_requests:
                limit.halve()
            elif reply.status == requests.codes.ok:
                limit.note_success()
                self._server.quirks.retries_help = True
            return reply

    def _follow_redirects(self, method: str, url: str, params: _Params) -> HttpReply:
        reply = self._send(method, url, params)
        for _ in range(_MAX_REDIRECTS):
            if not (target := reply.location and _safe_redirect_url(url, reply.location)):
                break
            # A GET's parameters are in the new address.
            moved = self._send(method, target, params if method == "POST" else {})
            url, reply = target, replace(moved, redirected_to=reply.location)
        return reply

    def _send(self, method: str, url: str, params: _Params) -> HttpReply:
        server, deadline = self._server, self._deadline
        # The extra second lets the scheduler time out first; its message can name the task.
        timeout = deadline.remaining + 1
        options: dict[str, Any] = server.request_options() | {
            "data" if method == "POST" else "params": params,
            "stream": True,
            "timeout": (min(_CONNECT_SECONDS, timeout), timeout),
        }
        with abort_on_cancel(deadline), self.request(method, url, **options) as response:
            reply = _read_reply(response, server, deadline)
        deadline.check()
        return reply


def _safe_redirect_url(url: str, location: str) -> str | None:
    """Return a redirect's URL if it keeps the origin or only upgrades the same host to HTTPS."""
    try:
        old, new = urlsplit(url), urlsplit(urljoin(url, location))
        default_port = 443 if old.scheme == "https" else 80
        same_origin = (old.scheme, old.port or default_port) == (
            new.scheme,
            new.port or default_port,
        )
        port = f":{new.port}" if new.port else ""
    except ValueError:
        return None
    if old.hostname != new.hostname or not (
        same_origin or (old.scheme, new.scheme) == ("http", "https")
    ):
        return None
    # Use the original host name, because parsers disagree about the host of a malformed URL.
    host = f"[{old.hostname}]" if ":" in (old.hostname or "") else old.hostname
    return new._replace(netloc=f"{host}{port}").geturl()


def _read_reply(response: requests.Response, server: HttpClient, deadline: Deadline) -> HttpReply:
    """Read a response within the size limits, which count bytes after decompression."""
    body, is_large = bytearray(), False
    with ExitStack() as stack:
        for chunk in response.iter_content(MAX_ERROR_BYTES):
            deadline.check()
            body += chunk
            if response.status_code != requests.codes.ok and len(body) >= MAX_ERROR_BYTES:
                break
            if len(body) > _MAX_BODY_BYTES:
                body.clear()  # the traceback would keep it alive
                raise server.errors.answer_too_large(f"over {_MAX_BODY_BYTES >> 20} MiB")
            if len(body) > _LARGE_BODY_BYTES and not is_large:
                stack.enter_context(server.large_answers.slot(deadline))
                is_large = True
        # `requests` has no public way to keep the body of a response that was read as a stream.
        response._content = bytes(body)
    location = response.headers["location"] if response.is_redirect else ""
    retry_after = response.headers.get("retry-after", "")
    return HttpReply(
        response.status_code, response.content, retry_after, location, response=response
    )


def _parse_json(reply: HttpReply, server: HttpClient) -> Any:
    estimate = sum(reply.body.count(mark) * size for mark, size in _PARSED_BYTES_PER_MARK.items())
    if estimate > _MAX_PARSED_BYTES:
        raise server.errors.answer_too_large("more values than fit in memory")
    try:
        return json.loads(reply.body.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        raise server.errors.not_json(reply) from None


def _parse_envelope(reply: HttpReply, server: HttpClient, context: Context) -> dict[str, Any]:
    """Parse the JSON envelope that Prometheus and Loki use, and note its warnings as gaps."""
    payload = _parse_json(reply, server)
    if not isinstance(payload, dict) or payload.get("status") != "success":
        raise server.errors.unexpected_answer(reply)
    reasons = _partial_reasons(payload)
    if limit := next(filter(_LIMIT_WARNING.search, reasons), None):
        raise server.errors.stopped_at_limit(limit)
    for reason in reasons[:_MAX_WARNINGS]:
        text = f"{server.name} gave a partial answer: {server.errors.quote(reason)}"
        context.note_gap(text, partial=True)
    # Some servers leave out "data" when the result is empty.
    return {"data": None} | payload


def _partial_reasons(payload: dict[str, Any]) -> list[str]:
    warnings = payload.get("warnings") or []
    texts = map(str, warnings if isinstance(warnings, list) else [warnings])
    # PromQL's own remarks on a query do not mean that data is missing.
    reasons = [text for text in texts if not text.startswith("PromQL ")]
    if payload.get("isPartial") is True:
        reasons.append("some of its storage nodes did not answer (isPartial)")
    return reasons
