"""Records the requests that a run sends to a server, and replays them without opsagent."""

import http.client
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from support import stand_ins

MAX_PARALLEL = 4
_CONTENT_HEADERS = ("Content-Type", "Content-Encoding")


class RelayedRequest(NamedTuple):
    server: str
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


class RelayedAnswer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class RelayedExchange(NamedTuple):
    request: RelayedRequest
    answer: RelayedAnswer


class ReplayResult(NamedTuple):
    seconds: float
    failures: int


# What a request counts as while it is under way, or if its server never answers.
_UNANSWERED = RelayedAnswer(0, {}, b"")


def send(request: RelayedRequest) -> RelayedAnswer:
    """Send the request and read the body, but neither unzip nor parse it."""
    address = urlsplit(request.server).netloc
    with closing(http.client.HTTPConnection(address, timeout=300)) as client:
        try:
            client.request(request.method, request.target, request.body or None, request.headers)
            answer = client.getresponse()
            body = answer.read()
        except (OSError, http.client.HTTPException):
            # Loki hangs up on a query that takes too long.
            return _UNANSWERED
    headers = {name: value for name in _CONTENT_HEADERS if (value := answer.getheader(name))}
    return RelayedAnswer(answer.status, headers, body)


@contextmanager
def recording(server: str, exchanges: dict[int, RelayedExchange]) -> Iterator[str]:
    """Yield a URL that relays to `server`, and fill `exchanges` in order of arrival."""

    def relay(incoming: stand_ins.Request) -> None:
        body = incoming.rfile.read(int(incoming.headers.get("Content-Length", 0)))
        headers = {k: v for k, v in incoming.headers.items() if k.lower() != "host"}
        request = RelayedRequest(server, incoming.command, incoming.path, headers, body)
        exchanges[id(request)] = RelayedExchange(request, _UNANSWERED)
        answer = send(request)
        if answer is _UNANSWERED:
            return
        exchanges[id(request)] = RelayedExchange(request, answer)
        incoming.send_response(answer.status)
        for name, value in {**answer.headers, "Content-Length": str(len(answer.body))}.items():
            incoming.send_header(name, value)
        incoming.end_headers()
        incoming.wfile.write(answer.body)

    with stand_ins.serving(relay) as address:
        yield address


def replay_side_by_side(exchanges: Sequence[RelayedExchange]) -> ReplayResult:
    started = time.perf_counter()
    with ExitStack() as stack:
        servers = {exchange.request.server for exchange in exchanges}
        pools = {url: stack.enter_context(ThreadPoolExecutor(MAX_PARALLEL)) for url in servers}
        sent = [pools[item.request.server].submit(_fails_now, item) for item in exchanges]
    return ReplayResult(time.perf_counter() - started, sum(future.result() for future in sent))


def replay_one_at_a_time(exchanges: Sequence[RelayedExchange]) -> ReplayResult:
    started = time.perf_counter()
    failures = sum(map(_fails_now, exchanges))
    return ReplayResult(time.perf_counter() - started, failures)


def _fails_now(exchange: RelayedExchange) -> bool:
    answer = send(exchange.request)
    return answer is _UNANSWERED or answer.status not in (200, exchange.answer.status)
