import signal
import subprocess
import sys
import threading
from base64 import b64encode

import pytest

from tests.support import servers
from tests.support.stand_ins import serving

SECRET = "s3cr3t" + "-value"
HEADERS = b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"
EMPTY = {"status": "success"}

both_sources = pytest.mark.parametrize("flag", ["--prometheus", "--loki"])


def test_both_down_names_each_address_cause_and_fix(investigate):
    prometheus, loki = (f"127.0.0.1:{servers.free_port()}" for _ in range(2))
    sources = ("--prometheus", f"http://me:{SECRET}@{prometheus}/p", "--loki", f"http://{loki}")

    run = investigate("why is it slow?", *sources, "--fail-on", "inconclusive")

    assert (run.code, run.report["verdict"], run.report["degraded"]) == (3, "inconclusive", True)
    assert f"Prometheus at http://{prometheus}/p: the connection was refused" in run.err
    assert f"Loki at http://{loki}: the connection was refused" in run.err
    assert "OPSAGENT_PROMETHEUS_URL" in run.err
    assert "OPSAGENT_LOKI_URL" in run.err
    assert SECRET not in run.out + run.err


@both_sources
@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (lambda r: r.answer(200, "<html>Sign in</html>"), "an HTML page"),
        (lambda r: r.answer(200, '{"status": "succ'), "did not answer as"),
        (lambda r: r.answer(200, {"status": "success", "data": 7}), "JSON of another shape"),
        (lambda r: r.answer(401, "no org id"), "_TENANT"),
        (lambda r: r.answer(403, ""), "_TOKEN"),
        (lambda r: r.answer(404, "404 page not found"), "with any prefix"),
        (lambda r: r.answer(503, f"\x1b[2J password={SECRET}"), "overloaded"),
        (lambda r: r.answer(302, "", Location=f"/login?next={SECRET}"), "redirects to /login."),
        (lambda r: r.wfile.write(HEADERS + b"{"), "the connection broke"),
        (lambda r: None, "the connection broke"),
    ],
)
def test_a_bad_answer_is_explained(investigate, flag, respond, message):
    with serving(respond) as url:
        run = investigate("why is it slow?", flag, url)

    assert (run.code, run.report["tasks"][0]["status"]) == (3, "failed")
    assert url in run.err
    assert message in run.err
    assert SECRET not in run.out + run.err
    assert "\x1b" not in run.err


@both_sources
def test_an_empty_server_is_no_data_and_no_fault(investigate, flag):
    with serving(lambda request: request.answer(200, EMPTY)) as url:
        run = investigate("why is it slow?", flag, url, "--service", "cart")

    assert (run.code, run.report["degraded"]) == (3, False)


@both_sources
@pytest.mark.parametrize(
    "respond",
    [lambda r: r.hang(), lambda r: r.drip(b"HTTP/1.1 200 OK\r\nX-"), lambda r: r.drip(HEADERS)],
    ids=["silence", "dripped headers", "dripped body"],
)
def test_a_timeout_frees_its_thread(investigate, flag, respond):
    before = set(threading.enumerate())
    with serving(respond) as url:
        run = investigate("why is it slow?", flag, url, "--timeout", 0.4)
        ours = [t for t in set(threading.enumerate()) - before if t.name.startswith("opsagent")]
        for thread in ours:
            thread.join(20)
        assert not any(thread.is_alive() for thread in ours)

    assert (run.code, run.report["tasks"][0]["status"]) == (3, "timeout")
    assert url in run.report["tasks"][0]["error"]


@both_sources
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"TOKEN": SECRET, "TENANT": "a"}, (f"Bearer {SECRET}", "a")),
        (
            {"USERNAME": "me", "PASSWORD": SECRET},
            ("Basic " + b64encode(f"me:{SECRET}".encode()).decode(), None),
        ),
    ],
)
def test_credentials_are_sent_and_never_shown(investigate, monkeypatch, flag, settings, expected):
    for name, value in settings.items():
        monkeypatch.setenv(f"OPSAGENT_{flag[2:].upper()}_{name}", value)
    seen = set()

    def echo(request):
        seen.add((request.headers["Authorization"], request.headers["X-Scope-OrgID"]))
        request.answer(401, f"who is {SECRET} or {request.headers['Authorization']}?")

    with serving(echo) as url:
        run = investigate("why is it slow?", flag, url)

    assert seen == {expected}
    assert SECRET not in run.out + run.err
    assert expected[0].split()[1] not in run.out + run.err


@pytest.mark.parametrize("answered", [0, 1], ids=["while scoping", "during a task"])
def test_ctrl_c_ends_the_process_while_a_server_hangs(answered):
    stuck, requests = threading.Event(), []

    def respond(request):
        requests.append(request.path)
        if len(requests) <= answered:
            return request.answer(200, EMPTY)
        stuck.set()
        return request.hang()

    with serving(respond) as url:
        command = [sys.executable, "-m", "opsagent", "investigate", "why slow?", "--loki", url]
        process = subprocess.Popen(
            command,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts background jobs with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert stuck.wait(30)
        process.send_signal(signal.SIGINT)
        _, message = process.communicate(timeout=30)

    assert (process.returncode, message) == (130, "Interrupted.\n")


@pytest.mark.parametrize("path", ["/loki", "/loki/api/v1/push", "/api/v1"])
def test_an_address_that_ends_in_the_apis_own_path_is_named(investigate, path):
    with serving(lambda request: request.answer(404, "404 page not found")) as url:
        run = investigate("why is it slow?", "--loki", f"{url}/prefix{path}")

    assert f"without {path}, which" in run.err
