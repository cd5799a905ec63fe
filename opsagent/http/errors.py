"""Describes a failed request: the address, the cause and the fix."""

import json
import re
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.client import IncompleteRead

import requests

from opsagent.errors import AnswerTooLargeError, QueryRefusedError, SourceError
from opsagent.util.text import one_line
from opsagent.util.units import duration

MAX_ERROR_BYTES = 64 * 1024
# Loki, Mimir, Thanos and VictoriaMetrics report some limits with a 5xx, as do gateways to them.
_LIMIT_EXCEEDED = re.compile(
    r"maximum (number )?of (series|chunks)|max(imum)? (entries|resolution)|err-mimir-max-"
    r"|exceeded (\w+ ){1,2}limit|limit \d+ (violated|exceeded)|exceeds (the (\w+ )?)?limit"
    r"|too many (samples|bytes|chunks|points|series)|query too large|larger than (the )?max"
    r"|hit the (max|aggregated)|matching (unique )?timeseries exceeds"
    r"|-search\.max(Samples|Unique|Series|Points|Memory|Response)",
    re.IGNORECASE,
)
_MALFORMED_QUERY = re.compile(r"parse error|pipeline error|many-to-many matching", re.IGNORECASE)
_TIMED_OUT = re.compile(
    r"(query|request) timed out|deadline ?exceeded|timeout exceeded|maxQueryDuration", re.IGNORECASE
)

_GRAFANA_PROXY = "/api/datasources/proxy/"
_API_PATH = re.compile(r"(?<!/)(?:/loki|(?:/loki)?/api/v[12](?:/[\w/]*)?)$")
_PRODUCTS_WITH_URL_FLAG = ("Prometheus", "Loki", "Alertmanager")
_LIMIT_FIX = "A shorter window may fit the server's limits."


@dataclass(frozen=True)
class HttpReply:
    """What a server sent, and what kind of failure that is."""

    status: int
    body: bytes
    retry_after: str = ""
    location: str = ""
    redirected_to: str = ""  # the target of the last redirect that was followed
    response: requests.Response | None = field(default=None, repr=False)

    @property
    def headers(self) -> Mapping[str, str]:
        return {} if self.response is None else self.response.headers

    @cached_property
    def body_start(self) -> str:
        return self.body[:MAX_ERROR_BYTES].decode(errors="replace").strip("\ufeff \t\r\n")

    @cached_property
    def message(self) -> str:
        """The server's error message, not yet masked."""
        if self.body_start.startswith("<"):
            return "an HTML page"
        with suppress(ValueError, AttributeError, RecursionError):
            fields = json.loads(self.body_start)
            return _error_text(fields.get("error") or fields.get("message") or self.body_start)
        return self.body_start

    @property
    def url_too_long(self) -> bool:
        return self.status in (414, 431)

    @property
    def refuses_query(self) -> bool:
        """Whether the query itself is at fault: it is malformed, or over one of the limits."""
        if self.status in (400, 413, 422) or self.url_too_long:
            return True
        patterns = (_LIMIT_EXCEEDED, _MALFORMED_QUERY)
        return self.status >= 500 and any(pattern.search(self.message) for pattern in patterns)

    @property
    def timed_out(self) -> bool:
        # 524 is Cloudflare's 504.
        says_timeout = self.status >= 499 and bool(_TIMED_OUT.search(self.message))
        return says_timeout or self.status in (504, 524)

    @property
    def is_retryable(self) -> bool:
        """Whether the same request might succeed in a moment."""
        server_error = self.status >= 500 and self.status not in (501, 505, 511)
        return self.status == 429 or (server_error and not (self.refuses_query or self.timed_out))

    @property
    def from_grafana(self) -> bool:
        marks = ("grafanaBootData", "<title>Grafana", '"messageId"', '{"message":"Not found"')
        return any(mark in self.body_start for mark in marks)


@dataclass(frozen=True)
class ErrorMessages:
    product: str
    name: str
    mask: Callable[[str], str]
    context: str | None = None
    access_fix: str = ""  # the advice for a 401 or 403, if a cloud's credentials are used

    def unreachable(self, error: BaseException) -> SourceError:
        through = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
        cause, fix = _cause_and_fix(error, self._check, self.quote)
        return SourceError(f"Cannot reach {self.name}{through}: {cause}.", fix)

    def refused(self, reply: HttpReply) -> SourceError:
        """Return the error for a reply whose status is not 200."""
        return _with_status(self._refused(reply), reply)

    def _refused(self, reply: HttpReply) -> SourceError:
        if reply.location or (reply.redirected_to and reply.status == 404):
            return self._redirected(reply)
        if reply.url_too_long:
            return self.url_too_long(reply)
        if reply.refuses_query and not re.search("no org id|HTTPS (server|port)", reply.body_start):
            return QueryRefusedError(
                self._problem(reply), _LIMIT_FIX, self.quote(reply.message, 2000)
            )
        return SourceError(
            self._problem(reply), self._grafana_fix(reply) or self._status_fix(reply)
        )

    def url_too_long(self, reply: HttpReply) -> QueryRefusedError:
        post = "" if reply.url_too_long else ", and a POST was refused"
        reason = f"the query is too long for a URL{post}: {self.quote(reply.message, 2000)}"
        problem = f"{self._problem(reply)} The query is too long for a URL{post}."
        return QueryRefusedError(problem, "Allow POST or longer URLs at its gateway.", reason)

    def stopped_at_limit(self, warning: str) -> QueryRefusedError:
        problem = f"{self.name} stopped at a limit ({self.quote(warning)})."
        return QueryRefusedError(problem, _LIMIT_FIX, self.quote(warning, 2000))

    def wait_past_deadline(self, reply: HttpReply, wait: float) -> SourceError:
        problem = f"{self._problem(reply)} It asks for a wait of {duration(wait)}"
        return SourceError(f"{problem}, which is past the deadline.", "Try again after that.")

    def answer_too_large(self, amount: str) -> SourceError:
        return AnswerTooLargeError(
            f"{self.name} sent {amount} in one answer.", "Ask about a shorter window."
        )

    def not_json(self, reply: HttpReply) -> SourceError:
        if not reply.body_start.startswith("{"):
            return self.unexpected_answer(reply)
        return SourceError(
            f"{self.name} did not answer as {self.product}'s API does; its JSON is cut off or "
            f"damaged ({len(reply.body):,} bytes).",
            "Try again, and check any proxy in between.",
        )

    def broke_off(self, error: object) -> SourceError:
        reason = self.quote(_error_text(error))
        return SourceError(f"{self.name} broke off its answer ({reason}).", "See its logs.")

    def unexpected_answer(self, reply: HttpReply) -> SourceError:
        return _with_status(self._unexpected_answer(reply), reply)

    def _unexpected_answer(self, reply: HttpReply) -> SourceError:
        if reply.redirected_to:
            return self._redirected(reply)
        message = self.quote(reply.message) or "nothing"
        return SourceError(
            f"{self.name} did not answer as {self.product}'s API does; it sent: {message}.",
            self._grafana_fix(reply)
            or f"{self._check('url')}; if a login guards it, set {self.setting('token')}.",
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap code that reads an answer, so that JSON of another shape raises `SourceError`."""
        try:
            yield
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise self.unexpected_answer(HttpReply(200, b"JSON of another shape")) from error

    def quote(self, text: str, limit: int = 200) -> str:
        """Return a server's text masked, on one line, and shortened in the middle."""
        # Mask first, because masking would not recognise half of a secret.
        line = one_line(self.mask(text))
        # Some servers repeat the whole query first, and give the cause last.
        return line if len(line) <= limit else f"{line[: limit // 2]}…{line[-limit // 2 :]}"

    def _problem(self, reply: HttpReply) -> str:
        message = self.quote(reply.message)
        return f"{self.name} answered {reply.status}{f' ({message})' if message else ''}."

    def _redirected(self, reply: HttpReply) -> SourceError:
        target = self.quote(re.split("[?#;]", reply.location or reply.redirected_to)[0])
        return SourceError(
            f"{self.name} redirects to {target}.",
            self._grafana_fix(reply)
            or f"{self._check('url')}; if that is a login page, set {self.setting('token')}.",
        )

    def _status_fix(self, reply: HttpReply) -> str:
        if "no org id" in reply.message:
            return f"Set {self.setting('tenant')}."
        if reply.status == 400:
            return f"{self._check('url')}: should it be https://?"
        if reply.status in (401, 403):
            login = f"{self._check('token')}, or {self.setting('username')} and its password."
            return self.access_fix or login
        if reply.status == 407:
            return f"{self._check('proxy')}, or HTTP_PROXY: the proxy wants a user and password."
        if reply.timed_out:
            return "The query timed out there; ask about a shorter window."
        if reply.status == 429:
            return f"It is overloaded; try again, or lower {self.setting('max_in_flight')}."
        if reply.status >= 500:
            return "It is overloaded or unhealthy; try again, or see its logs."
        if path := _API_PATH.search(self.name):
            return f"{self._check('url')}: try it without {path[0]}, which opsagent adds itself."
        return f"{self._check('url')}: the base address, with any prefix."

    def _grafana_fix(self, reply: HttpReply) -> str:
        if not reply.from_grafana or _GRAFANA_PROXY in self.name:
            return ""
        return (
            f"This looks like Grafana. Add {_GRAFANA_PROXY}uid/UID to its base address, with the "
            f"data source's UID, and set {self.setting('token')} to a service account's token."
        )

    def _check(self, key: str) -> str:
        has_flag = key == "url" and self.product in _PRODUCTS_WITH_URL_FLAG and not self.context
        flag = f"--{self.product.lower()} or " * has_flag
        return f"Check {flag}{self.setting(key)}"

    def setting(self, key: str) -> str:
        """Return the name under which the user sets `key` for this server."""
        if self.context:  # a named context ignores the environment variables
            return f"contexts.{self.context}.{self.product.lower()}.{key}"
        return f"OPSAGENT_{self.product}_{key}".upper()


def _with_status(error: SourceError, reply: HttpReply) -> SourceError:
    error.status = reply.status
    return error


def _error_text(error: object) -> str:
    """Jaeger, Google and Azure put the message inside an object."""
    return str(error.get("message") or error if isinstance(error, dict) else error)


def was_dropped(error: BaseException) -> bool:
    return isinstance(
        _cause(error), ConnectionResetError | ConnectionAbortedError | BrokenPipeError
    )


def _cause_and_fix(
    error: BaseException, check: Callable[[str], str], quote: Callable[[str], str]
) -> tuple[str, str]:
    """Describe a connection error. `check` gives the advice to check a setting, by its key."""
    proxied = isinstance(error, requests.exceptions.ProxyError)
    address = f"{check('proxy')}, or HTTPS_PROXY" if proxied else check("url")
    if isinstance(error, requests.exceptions.ContentDecodingError):
        return "its compressed answer is damaged", "Check any proxy in between."
    if isinstance(error, requests.exceptions.InvalidSchema):
        return "the proxy is not an HTTP one", f"{check('proxy')}, or HTTPS_PROXY and ALL_PROXY."
    match root := _cause(error):
        case ConnectionRefusedError():
            return "the connection was refused", f"{address}, and that the server is running."
        case socket.gaierror():
            return "the host name is unknown", f"{address}, and your VPN."
        case TimeoutError():
            step = "TLS handshake" if "handshake" in str(root) else "connection"
            return f"the {step} timed out", f"{address}, and your VPN."
        case ssl.SSLCertVerificationError():
            cause = f"its certificate is not trusted ({quote(root.verify_message)})"
            return cause, f"{check('ca_file')}: it names your CA's certificate."
        case ssl.SSLError():
            return _tls_failure(str(root), address, check)
        case IncompleteRead():
            return "the connection broke before the answer's end", "Try again, or see its logs."
    fix = f"{address}, and that the server is running."
    request = getattr(error, "request", None)
    if was_dropped(error) and request and request.url.startswith("https:"):
        # With TLS 1.3, the reset can arrive before the alert that asks for a certificate.
        fix += f" It may want a client certificate. {check('cert_file')}."
    return f"the connection broke ({quote(str(root) or repr(root))})", fix


def _tls_failure(message: str, address: str, check: Callable[[str], str]) -> tuple[str, str]:
    if "CERTIFICATE" in message or "UNKNOWN_CA" in message:
        return "it wants a client certificate that it trusts", f"{check('cert_file')}."
    if "HANDSHAKE_FAILURE" in message or "EOF" in message:
        return "it broke off TLS", f"It may want a client certificate. {check('cert_file')}."
    return "TLS failed", f"{address}: should it be http://?"


def _cause(error: BaseException) -> BaseException:
    # urllib3 wraps some errors without raising them, so their cause is only an argument.
    wrapped = (argument for argument in error.args if isinstance(argument, BaseException))
    inner = error.__cause__ or error.__context__ or next(wrapped, None)
    return _cause(inner) if inner else error
