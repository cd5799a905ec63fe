import json
import threading
from contextlib import suppress

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.app.tracing import flush_traces
from opsagent.errors import UsageError
from opsagent.tracing.config import read_export_config
from tests.support.otlp import Receiver, receiving, serving_grpc
from tests.support.servers import free_port
from tests.support.stand_ins import serving
from tests.support.talking import talk

OTLP = "OTEL_EXPORTER_OTLP_"
JOB = "0af7651916cd43dd8448eb211c80319c"
LISTING_IMPORTS = """
import atexit, sys
atexit.register(lambda: print([m for m in sys.modules if "opentelemetry" in m or "opsagent.tracing" in m], file=sys.stderr))
from opsagent.cli.main import run; run()
"""  # noqa: E501


def greet():
    talk().ask("hello")
    flush_traces()


def test_nothing_is_imported_unless_export_is_asked_for(process, small):
    done = process(*small, code=LISTING_IMPORTS, OTEL_SERVICE_NAME="mine")

    assert (done.returncode, done.said) == (0, ["[]"])


@pytest.mark.parametrize(
    "switch",
    ["OTEL_SDK_DISABLED=True", "OTEL_TRACES_EXPORTER=none", "OTEL_TRACES_SAMPLER=always_off"],
)
def test_it_can_be_switched_off(receiver, monkeypatch, caplog, switch):
    monkeypatch.setenv(*switch.split("="))

    greet()

    assert (receiver.requests, caplog.messages) == ([], [])


def test_a_ratio_samples_whole_traces(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    conversation = talk()

    for _ in range(40):
        conversation.ask("hello")

    assert 0 < len(roots := receiver.traces()) < 40
    assert {len(root.walk()) for root in roots} == {3}


def test_the_resource_and_the_endpoint_for_traces(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=on%20call,service.name=first")
    greet()
    monkeypatch.setenv("OTEL_SERVICE_NAME", "second")
    monkeypatch.setenv(f"{OTLP}TRACES_ENDPOINT", f"{receiver.url}/exact")
    greet()

    first, second = (root.resource for root in receiver.traces())
    assert (first["service.name"], second["service.name"]) == ("first", "second")
    assert first["team"] == "on call"
    assert receiver.paths == ["/v1/traces", "/exact"]


@pytest.mark.parametrize(
    ("parent", "links"),
    [(f"00-{JOB}-b7ad6b7169203331-01", [JOB]), (f"00-{JOB}-{'0' * 16}-01", []), ("nonsense", [])],
)
def test_traceparent_is_a_link(receiver, monkeypatch, parent, links):
    monkeypatch.setenv("TRACEPARENT", parent)

    greet()

    assert [link.trace_id.hex() for link in receiver.trace().raw.links] == links
    assert receiver.trace().trace_id != JOB


def test_a_host_program_keeps_its_provider_and_its_warnings(receiver, process, small, telemetry):
    code = """
import logging, sys, threading, opsagent
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opsagent.tracing.export import capture_warnings
trace.set_tracer_provider(own := TracerProvider())
with trace.get_tracer("host").start_as_current_span("deploy") as span:
    print(opsagent.investigate("what broke?", paths=sys.argv[1]).trace_id)
    print(f"{span.get_span_context().trace_id:032x}")
assert trace.get_tracer_provider() is own
with capture_warnings([]):
    (other := threading.Thread(target=logging.getLogger("opentelemetry.x").warning, args=["mine"])).start()
    other.join()
"""  # noqa: E501
    done = process(str(telemetry.folder), code=code)

    root = receiver.trace()
    assert done.stdout.split() == [root.trace_id, root.raw.links[0].trace_id.hex()]
    assert (done.returncode, done.said) == (0, ["mine"])


def test_a_trace_that_is_sent_at_exit_leaves_standard_error_clean(receiver, process):
    done = process("investigate", "is order-service ok?", "--demo", "--format", "json")

    assert (done.returncode, done.said) == (0, [])
    assert receiver.trace().trace_id == json.loads(done.stdout)["trace_id"]


def test_tls_to_a_collector_without_it_costs_one_line(process, small, monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    with receiving(monkeypatch, "grpc") as receiver:
        done = process(*small, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url.replace("http", "https"))

    (line,) = done.said
    assert "(WRONG_VERSION_NUMBER)" in line


def test_the_console_is_standard_error(process, small):
    done = process(*small, OTEL_TRACES_EXPORTER="console")

    assert f'"trace_id": "0x{json.loads(done.stdout)["trace_id"]}"' in done.stderr


def test_without_the_extra_it_says_so_once_and_goes_on(receiver, process, small):
    code = (
        "import sys; sys.modules['opentelemetry'] = None; from opsagent.cli.main import run; run()"
    )

    done = process(*small, "--fail-on", "incident", code=code)

    line, gate = done.said
    assert gate.startswith("Failing on incident")
    assert "pip install" in line
    assert "opentelemetry-sdk" in line
    assert (done.returncode, receiver.requests) == (1, [])


@pytest.mark.parametrize("fault", ["dead", "hung"])
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_broken_collector_costs_one_line(process, small, protocol, fault):
    ended = threading.Event()
    hanging = serving_grpc if protocol == "grpc" else serving
    with hanging(lambda *request: ended.wait(90)) as url:
        url = url if fault == "hung" else f"http://127.0.0.1:{free_port()}"
        variables = {"ENDPOINT": url, "PROTOCOL": protocol, "TIMEOUT": "600000"}
        try:
            done = process(*small, **{OTLP + name: value for name, value in variables.items()})
        finally:
            ended.set()

    reason = "Connection refused" if fault == "dead" else "no answer in time"
    (line,) = done.said
    assert line.startswith(f"Traces are not sent to {url.removeprefix('http://')} ({reason}).")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "incident")


def test_an_answer_does_not_wait_for_the_collector(monkeypatch):
    receiver, reached, released = Receiver(), threading.Event(), threading.Event()

    def slowly(http):
        reached.set()
        assert released.wait(30)
        receiver.over_http(http)

    with serving(slowly) as url:
        monkeypatch.setenv(f"{OTLP}ENDPOINT", url)
        talk().ask("hello")
        assert reached.wait(30)
        talk().ask("hello")
        assert not receiver.requests
        released.set()

        assert len(receiver.traces()) == 2


def test_a_refusal_is_told_once_until_the_collector_has_recovered(monkeypatch, caplog):
    statuses = [401, 401, 200, 403]

    def answer(http):
        http.rfile.read(int(http.headers["Content-Length"]))
        http.answer(statuses.pop(0), "")

    with serving(answer) as url:
        monkeypatch.setenv(f"{OTLP}ENDPOINT", url.replace("//", "//me:hunter2pw@"))
        for _ in range(4):
            greet()

    first, second = (r.message for r in caplog.records if r.name == "opsagent.tracing")
    assert first.startswith(f"Traces are not sent to {url[7:]} (401 Unauthorized).")
    assert "(403 Forbidden)" in second


def test_a_refusal_over_grpc(monkeypatch, caplog):
    with serving_grpc(lambda _, call: call.abort(grpc.StatusCode.UNAUTHENTICATED, "no")) as url:
        monkeypatch.setenv(f"{OTLP}ENDPOINT", url)
        monkeypatch.setenv(f"{OTLP}TRACES_PROTOCOL", "grpc")
        greet()

    assert "(UNAUTHENTICATED)" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("name", "value", "words", "traces"),
    [
        ("OTEL_TRACES_EXPORTER", "zipkin", "must be otlp, console or none", 0),
        (f"{OTLP}PROTOCOL", "http/json", "must be http/protobuf or grpc", 0),
        (
            f"{OTLP}TRACES_ENDPOINT",
            "http://127.0.0.1:port",
            "TRACES_ENDPOINT must be an address",
            0,
        ),
        (f"{OTLP}HEADERS", "Authorization: Bearer hunter2pw", "HEADERS must be like", 0),
        (f"{OTLP}TIMEOUT", "soon", "TIMEOUT is ignored", 1),
        ("OTEL_TRACES_SAMPLER", "often", "sampler often", 1),
        ("OTEL_RESOURCE_ATTRIBUTES", "team", "team", 1),
    ],
)
def test_a_bad_value_is_told_once(receiver, monkeypatch, caplog, name, value, words, traces):
    monkeypatch.setenv(name, value)

    greet()
    greet()

    (line,) = (record.message for record in caplog.records if record.name == "opsagent.tracing")
    assert words in line
    assert "hunter2pw" not in caplog.text
    assert len(receiver.traces()) == 2 * traces


@pytest.mark.parametrize(("value", "seconds"), [("2500", 2.5), ("5", 5), ("", 10), ("0", 3600)])
def test_a_timeout_is_milliseconds_unless_that_is_absurd(value, seconds):
    assert read_export_config({f"{OTLP}TIMEOUT": value}, pytest.fail).collector.seconds == seconds


@given(
    st.dictionaries(
        st.sampled_from([OTLP + name for name in ("ENDPOINT", "PROTOCOL", "HEADERS", "TIMEOUT")]),
        st.lists(st.sampled_from([*"[]:@/,=%-1é\n ", "http://", "grpc", "nan", "a"])).map("".join),
    )
)
def test_any_variables_give_a_collector_or_a_usage_error(variables):
    with suppress(UsageError):
        collector = read_export_config(variables, lambda warning: None).collector
        assert collector.address
        assert 0 < collector.seconds <= 3600
