"""Authentication, error responses, request logs and metrics."""

import errno
import hmac
import logging
import os
import re
import socket
import sys
import time
import traceback
from base64 import b64decode
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from ipaddress import ip_address

from fastapi import Request
from fastapi.responses import JSONResponse
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opsagent.domain.report import Report
from opsagent.errors import OpsagentError, UsageError
from opsagent.render.html import CONTENT_SECURITY_POLICY
from opsagent.util.text import flags_as_fields, one_line
from opsagent.util.units import rfc3339

_RETRY_AFTER = {"Retry-After": "10"}
_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")

_MAX_LINE_LENGTH = 1000

_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_HUNG_UP = 499  # nginx's status for a client that hung up


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, has_token: bool) -> socket.socket:
    """Open the listening socket. An address that others can reach needs a token."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise UsageError(
            f"--host {one_line(host, 60)!r} is no address.",
            "Give one such as 127.0.0.1 or 0.0.0.0, and the port with --port.",
        ) from None
    # Of a name's addresses, IPv4 comes first: more clients try it.
    family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
    if not (has_token or is_loopback(str(address[0]))):
        raise UsageError(
            f"Other machines could reach {host}, and no token is set.",
            "Set OPSAGENT_SERVER_TOKEN to a long random text, or leave out --host.",
        )
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except OSError as error:
        fix = "Give --host an address of this machine, and a --port that you may use."
        if error.errno == errno.EADDRINUSE:
            fix = "Stop what uses that port, or give another --port; 0 picks a free one."
        why = os.strerror(error.errno) if error.errno else error
        raise UsageError(f"Cannot listen on {host}, port {port}: {why}.", fix) from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpError(OpsagentError):
    def __init__(
        self, status: int, problem: str, fix: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(problem, fix)
        self.status = status
        self.headers = headers or (_RETRY_AFTER if status in (429, 503) else {})


def _http_error(error: BaseException) -> HttpError:
    """Turn any error into a status, a problem and a fix."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, UsageError):
        return HttpError(422, flags_as_fields(error.problem), flags_as_fields(error.fix))
    if isinstance(error, OpsagentError):
        return HttpError(503, error.problem, error.fix)
    return HttpError(
        500,
        f"A fault in opsagent itself ({type(error).__name__}).",
        "Please report it, with the trace that the server logs under OPSAGENT_DEBUG=1.",
    )


@dataclass(frozen=True, slots=True)
class AccessGuard:
    """Requires the token if there is one, and otherwise a request from this machine."""

    host: str  # as --host gave it
    token: str | None = field(repr=False)

    def check(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        if not self.token:
            self._check_local(headers.get("host", "").lower(), headers.get("origin"))
        elif path != "/healthz":
            self._check_token(self.token, headers.get("authorization", ""), method == "GET")

    def _check_local(self, host: str, origin: str | None) -> None:
        """Refuse requests from web pages, which can reach loopback, even under another name."""
        name = (found[1] or found[2]) if (found := _HOST.fullmatch(host)) else ""
        if not (name in ("localhost", self.host.lower()) or is_loopback(name)):
            raise HttpError(
                403,
                "The Host header names another machine.",
                "Ask at localhost, or start the server with OPSAGENT_SERVER_TOKEN.",
            )
        if origin is not None and origin.lower() != f"http://{host}":
            raise HttpError(
                403,
                "The Origin header names another site.",
                "Ask from a program, not from a web page.",
            )

    def _check_token(self, token: str, authorization: str, is_read: bool) -> None:
        scheme, _, given = authorization.partition(" ")
        offered = b""
        if scheme.lower() == "bearer":
            offered = given.strip().encode()
        # A browser also sends a remembered password for other sites, so that allows only reads.
        elif scheme.lower() == "basic" and is_read:
            offered = _password(given)
        # Digests are compared, so that timing does not reveal the token's length either.
        if not hmac.compare_digest(sha256(offered).digest(), sha256(token.encode()).digest()):
            fix = "Send it in the Authorization header, after the word Bearer."
            fix += " In a browser, give any name, and the token as the password." * is_read
            challenge = f'{"Basic" if is_read else "Bearer"} realm="opsagent"'
            raise HttpError(
                401, "The token is missing or wrong.", fix, {"WWW-Authenticate": challenge}
            )


def _password(credentials: str) -> bytes:
    try:
        return b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""


def describe_error(error: BaseException) -> str:
    if isinstance(error, OpsagentError):
        return str(error)
    return f"A fault in opsagent itself ({type(error).__name__}: {error})."


class ServerLog(logging.Handler):
    """The server's log lines and metrics. Libraries log here too, so their lines are masked."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        super().__init__(logging.WARNING)
        self._mask = mask
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"opsagent_{name}", text, labels, registry=registry)

        self.requests = counter("http_requests", "Requests answered.", "route", "code")
        self.notifications = counter("notifications", "Webhook bodies read.", "status")
        self.publications = counter("publications", "Tries to publish.", "destination", "status")
        self.abandoned = counter("episodes_abandoned", "Episodes that could not be investigated.")
        self._reports = counter("investigations", "Reports made.", "trigger", "verdict")
        self._seconds = Histogram(
            "opsagent_investigation_duration_seconds",
            "How long an investigation ran.",
            buckets=(0.5, 1, 2.5, 5, 10, 30, 60, 120, 300),
            registry=registry,
        )
        self.callers = Gauge("opsagent_callers", "Questions running or waiting.", registry=registry)
        self.episodes = Gauge(
            "opsagent_episodes_waiting", "Episodes with no report yet.", registry=registry
        )

    def say(self, text: str, error: BaseException | None = None) -> None:
        lines = f"{rfc3339(time.time())} {one_line(self._mask(text), _MAX_LINE_LENGTH)}\n"
        if error and not isinstance(error, OpsagentError) and os.environ.get("OPSAGENT_DEBUG"):
            lines += self._mask("".join(traceback.format_exception(error)))
        with suppress(OSError, ValueError):  # the work goes on when the log's reader has left
            sys.stderr.write(lines)
            sys.stderr.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), record.exc_info[1] if record.exc_info else None)

    def note_report(self, report: Report, trigger: str) -> None:
        self._reports.labels(trigger, report.verdict.value).inc()
        self._seconds.observe(report.usage.seconds)
        found = [report.verdict.value, *(f"{s.who} {s.kind}" for s in report.suspects[:1])]
        found += ["degraded"] * report.degraded
        troubles = [gap.text for gap in report.gaps if gap.degrades or gap.warning]
        self.say(
            f"{report.id or 'Unsaved'} ({trigger}, {report.usage.seconds:.1f} s): "
            f'{", ".join(found)}. "{one_line(report.question, 120)}" {" ".join(troubles[:2])}'
        )


class Middleware:
    """Checks access, adds security headers, turns errors into JSON, and counts requests."""

    def __init__(
        self, app: ASGIApp, guard: AccessGuard, log: ServerLog, mask: Callable[[str], str]
    ) -> None:
        self._app, self._guard, self._log, self._mask = app, guard, log, mask

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if scope["method"] == "HEAD":  # as some health checks ask; uvicorn leaves out the body
            scope = {**scope, "method": "GET"}
        request, status = Request(scope), _HUNG_UP
        asked = one_line(f"{request.method} {scope['path']}", 100)

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        try:
            self._guard.check(request.method, scope["path"], request.headers)
            await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            self._log.say(f"{asked}: the caller hung up.")
        except Exception as error:  # noqa: BLE001 - the last resort
            http_error = _http_error(error)
            # A browser's first request has no password, and it asks for an icon too.
            if request.method != "GET" or http_error.status >= 500:
                self._log.say(f"{asked}: {http_error.status}. {describe_error(error)}", error)
            body = {"problem": self._mask(http_error.problem), "fix": self._mask(http_error.fix)}
            await JSONResponse(body, http_error.status, http_error.headers)(
                scope, receive, send_with_headers
            )
        route = getattr(scope.get("route"), "path", "other")
        self._log.requests.labels(route, status).inc()
