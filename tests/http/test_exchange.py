import gzip
import socket
import threading
import tracemalloc

import pytest

from opsagent.domain.events import Context
from opsagent.errors import AnswerTooLargeError, OutOfTimeError, QueryRefusedError, SourceError
from opsagent.util import concurrency
from opsagent.util.concurrency import Deadline
from tests.http.helpers import FINE, ask, in_turn, server_at
from tests.support.stand_ins import serving

OK = (200, FINE)
BUSY = (429, "too many outstanding requests")


@pytest.mark.parametrize("fault", [BUSY, (502, "<html>"), (None, "")])
def test_a_transient_fault_is_retried(fault):
    respond, seen = in_turn(fault, OK)
    with serving(respond) as url:
        assert (ask(server_at(url)), len(seen)) == (["fine"], 2)


@pytest.mark.parametrize(
    ("answer", "attempts", "kind", "message"),
    [
        (BUSY, 4, SourceError, "MAX_IN_FLIGHT"),
        ((500, "oops"), 3, SourceError, "unhealthy"),
        ((504, ""), 1, SourceError, "timed out there"),
        ((503, {"error": "query timed out in expression evaluation"}), 1, SourceError, "there"),
        ((429, "", {"Retry-After": 120}), 1, SourceError, "past the deadline"),
        ((503, "", {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), 1, SourceError, "past the"),
        ((500, "maximum of series (500) reached"), 1, QueryRefusedError, "500"),
        ((500, "rpc error: exceeded chunks limit"), 1, QueryRefusedError, "chunks"),
        ((503, "q" * 5000 + " matching timeseries exceeds 9"), 1, QueryRefusedError, "exceeds 9"),
        ((422, {"error": "too many samples"}), 1, QueryRefusedError, "samples"),
        ((400, "Client sent an HTTP request to an HTTPS server."), 1, SourceError, "https://"),
        ((404, '{"message":"Not found"}'), 1, SourceError, "proxy/uid/UID"),
        ((200, "<html><title>Grafana</title>"), 1, SourceError, "proxy/uid/UID"),
        ((200, '{"status": "succ'), 1, SourceError, "cut off"),
        ((200, "plain", {"Content-Encoding": "gzip"}), 1, SourceError, "damaged"),
        ((200, "[" + "[]," * 1_500_000), 1, AnswerTooLargeError, "fit in memory"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_lasting_fault_is_named(answer, attempts, kind, message):
    respond, seen = in_turn(answer)
    with serving(respond) as url, pytest.raises(SourceError, match=message) as caught:
        ask(server_at(url))

    assert (len(seen), caught.type) == (attempts, kind)
    assert message in getattr(caught.value, "said", message)


def test_retry_after_is_the_least_wait(monkeypatch):
    waits = []
    monkeypatch.setattr(Deadline, "sleep", lambda self, seconds: waits.append(seconds))
    with serving(in_turn((*BUSY, {"Retry-After": 7}), OK)[0]) as url:
        ask(server_at(url))

    assert [int(wait) for wait in waits] == [7]


def test_retries_stop_during_an_outage():
    respond, seen = in_turn((503, ""))
    with serving(respond) as url:
        server = server_at(url)
        for _ in range(3):
            with pytest.raises(SourceError):
                ask(server)

    assert len(seen) == 3 + 1 + 1


def test_the_concurrency_limit_is_shared_by_tenants_and_its_wait_can_be_cancelled():
    respond, seen = in_turn(OK)
    with serving(respond) as url:
        server = server_at(url, max_in_flight=1)
        context = Context("task", Deadline(600))
        with server.concurrency.slot(Deadline(30)):
            waiting = concurrency.start_thread(
                lambda: ask(server.for_tenant("a"), context=context), "test"
            )
            threading.Timer(0.1, context.deadline.cancel).start()
            assert isinstance(waiting.exception(20), OutOfTimeError)
        assert not seen
        assert ask(server) == ["fine"]


def test_the_concurrency_limit_shrinks_after_a_429_and_recovers():
    with serving(in_turn(BUSY, OK)[0]) as url:
        server = server_at(url)
        ask(server)
        assert server.concurrency.limit == 2
    for _ in range(100):
        server.concurrency.note_success()
    assert server.concurrency.limit == 4


@pytest.mark.parametrize("status", [414, 431])
def test_a_long_query_is_posted_from_then_on(status):
    respond, seen = in_turn((status, ""), OK)
    with serving(respond) as url:
        server = server_at(url)
        for query in ("long", "longer", "a"):
            ask(server.for_tenant("t"), query=query)

    assert [request.command for request in seen] == ["GET", "POST", "POST", "GET"]
    assert (seen[1].path, seen[1].form) == ("/api/v1/labels", "query=long")


@pytest.mark.parametrize(
    ("path", "attempts"), [("/api/v1/query", 2), ("/api/v1/label/a/values", 1)]
)
def test_a_query_that_cannot_be_posted_is_refused(path, attempts):
    respond, seen = in_turn((414, ""), (403, "non allow-listed POSTs not allowed"))
    with serving(respond) as url, pytest.raises(QueryRefusedError, match="too long"):
        ask(server_at(url), path)

    assert len(seen) == attempts


def test_a_redirect_is_followed_only_within_the_origin():
    elsewhere, leaked = in_turn(OK)
    with serving(elsewhere) as other:
        respond, seen = in_turn((308, "", {"Location": "/new?a=1"}), (302, "", {"Location": other}))
        with serving(respond) as url, pytest.raises(SourceError, match=f"redirects to {other}"):
            ask(server_at(url, token="t", headers={"X-Grafana-Org-Id": "2"}), a=1)

    assert (seen[1].path, seen[1].headers["X-Grafana-Org-Id"], leaked) == ("/new?a=1", "2", [])


def test_an_upgrade_to_https_on_another_host_is_not_followed():
    respond, _ = in_turn((301, "", {"Location": "https://localhost:1/"}))
    with serving(respond) as url, pytest.raises(SourceError, match="redirects to https"):
        ask(server_at(url))


@pytest.mark.parametrize(
    ("extra", "gaps"),
    [
        ({"warnings": ["store down"]}, 1),
        ({"warnings": "store down"}, 1),
        ({"isPartial": True}, 1),
        ({"isPartial": False, "warnings": ["PromQL info: not a counter"]}, 0),
    ],
)
def test_a_partial_answer_is_marked(extra, gaps):
    context = Context("task", Deadline(30))
    with serving(in_turn((200, FINE | extra))[0]) as url:
        ask(server_at(url), context=context)

    assert [gap.partial for gap in context.gaps] == [True] * gaps


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_an_endless_body_takes_bounded_memory(encoding):
    block = gzip.compress(b" " * 2**20) * 200 if encoding == "gzip" else b" " * 2**20

    def respond(request):
        request.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Encoding: {encoding}\r\n\r\n".encode())
        while True:
            request.wfile.write(block)

    tracemalloc.start()
    try:
        with serving(respond) as url, pytest.raises(SourceError, match="over 40 MiB"):
            ask(server_at(url))
        assert tracemalloc.get_traced_memory()[1] < 60 * 2**20
    finally:
        tracemalloc.stop()


def test_a_silent_handshake_is_named_or_cancelled(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = server_at(f"https://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("opsagent.http.client._CONNECT_SECONDS", 600)
        context = Context("task", Deadline(600))
        asking = concurrency.start_thread(lambda: ask(server, context=context), "test")
        with silent.accept()[0] as accepted:
            accepted.recv(1)
            context.deadline.cancel()
            assert isinstance(asking.exception(20), OutOfTimeError)

        monkeypatch.setattr("opsagent.http.client._CONNECT_SECONDS", 0.1)
        with pytest.raises(SourceError, match="TLS handshake timed out"):
            ask(server)


def test_a_hung_name_lookup_ends_at_the_deadline(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: over.wait(60) and [])

    with pytest.raises(OutOfTimeError):
        ask(server_at("http://127.0.0.1:1"), context=Context("task", Deadline(0.1)))
    over.set()
