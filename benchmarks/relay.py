"""Records the requests that a run sends to a server, and sends them again alone."""

import http.client
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from support import stand_ins

AT_A_TIME = 4
_CONTENT_HEADERS = ("Content-Type", "Content-Encoding")


class Request(NamedTuple):
    server: str
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Exchange(NamedTuple):
    request: Request
    answer: Answer


class Replay(NamedTuple):
    seconds: float
    failures: int


# What a request counts as while it is under way, or if its server never answers.
_UNANSWERED = Answer(0, {}, b"")


def send(request: Request) -> Answer:
    """The body is read, but neither unzipped nor parsed."""
    with closing(http.client.HTTPConnection(urlsplit(request.server).netloc, timeout=300)) as link:
        try:
            link.request(request.method, request.target, request.body or None, request.headers)
            answer = link.getresponse()
            body = answer.read()
        except (OSError, http.client.HTTPException):
            # Loki hangs up on a query that takes too long.
            return _UNANSWERED
    headers = {name: value for name in _CONTENT_HEADERS if (value := answer.getheader(name))}
    return Answer(answer.status, headers, body)


@contextmanager
def recording(server: str, exchanges: dict[int, Exchange]) -> Iterator[str]:
    """Yields an address to use in the server's place. `exchanges` is in order of arrival."""

    def relay(incoming: stand_ins.Request) -> None:
        body = incoming.rfile.read(int(incoming.headers.get("Content-Length", 0)))
        headers = {k: v for k, v in incoming.headers.items() if k.lower() != "host"}
        request = Request(server, incoming.command, incoming.path, headers, body)
        exchanges[id(request)] = Exchange(request, _UNANSWERED)
        answer = send(request)
        if answer is _UNANSWERED:
            return
        exchanges[id(request)] = Exchange(request, answer)
        incoming.send_response(answer.status)
        for name, value in {**answer.headers, "Content-Length": str(len(answer.body))}.items():
            incoming.send_header(name, value)
        incoming.end_headers()
        incoming.wfile.write(answer.body)

    with stand_ins.serving(relay) as address:
        yield address


def replay_side_by_side(exchanges: Sequence[Exchange]) -> Replay:
    started = time.perf_counter()
    with ExitStack() as stack:
        servers = {exchange.request.server for exchange in exchanges}
        pools = {server: stack.enter_context(ThreadPoolExecutor(AT_A_TIME)) for server in servers}
        sent = [pools[e.request.server].submit(_fails_now, e) for e in exchanges]
    return Replay(time.perf_counter() - started, sum(future.result() for future in sent))


def replay_one_at_a_time(exchanges: Sequence[Exchange]) -> Replay:
    started = time.perf_counter()
    failures = sum(map(_fails_now, exchanges))
    return Replay(time.perf_counter() - started, failures)


def _fails_now(exchange: Exchange) -> bool:
    answer = send(exchange.request)
    return answer is _UNANSWERED or answer.status not in (200, exchange.answer.status)
