import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.analysis.logs.events import LogEvent, read_events
from opsagent.analysis.logs.levels import Level, is_kind
from opsagent.domain.logs import LineKind, LogLine
from tests.support.log_examples import LINES

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)

JAVA = """\
org.example.dao.DataException: could not save
\tat org.example.Orders.save(Orders.java:12)
Caused by: org.example.pool.PoolException: no connection

The pool was last used 12 ms ago.
\tat org.example.Pool.get(Pool.java:40)
\t... 12 more
Caused by: java.net.ConnectException: Connection refused
\tat java.base/java.net.Socket.connect(Socket.java:609)
\tSuppressed: java.io.IOException: closed
\t... 20 common frames omitted"""
PYTHON = """\
Traceback (most recent call last):
  File "/app/db.py", line 3, in get
    return rows[key]
KeyError: 'id'

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "/app/api.py", line 9, in save
    raise ValueError("no id")
ValueError: no id"""
GO = """\
panic: runtime error: invalid memory address
[signal SIGSEGV: segmentation violation code=0x1 addr=0x0 pc=0x47]

goroutine 7 [running]:
main.(*Store).Save(0x0, {0x4c, 0x2})
\t/app/store.go:12 +0x1d
created by net/http.(*Server).Serve in goroutine 1
\t/usr/local/go/src/net/http/server.go:3285 +0x4b4"""
NODE = """\
TypeError: order is undefined
    at save (/app/orders.js:10:5)
    at async handle (/app/server.js:3:1)"""
TRACES = [
    (JAVA, "ConnectException", "java.net.ConnectException: Connection refused"),
    (PYTHON, "ValueError", "ValueError: no id"),
    (NODE, "TypeError", "TypeError: order is undefined"),
]


def events_of(*texts, pause=0.001):
    return read_events(LogLine(100 + at * pause, "shop", text) for at, text in enumerate(texts))


def separate(text):
    return text.split("\n")


def filtered(text):
    return [line for line in separate(text) if is_kind(line, LineKind.TROUBLE)]


def whole(text):
    return [text]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2025-03-01 10:00:00.123 ERROR 1 --- [  exec-1] c.e.Orders    : no route", "no route"),
        ("2025-03-01T10:00:00Z  WARN [shop,ab12,cd34] 1 --- [shop] [main] c.Orders : x", "x"),
        ("10:00:00.123 [main] ERROR com.example.Orders - no route", "no route"),
        ("10:00:00 ERROR [exec-1] c.z.h.Pool - HikariPool-1 - empty", "HikariPool-1 - empty"),
        ("10:00:00 ERROR HikariPool-1 - empty", "HikariPool-1 - empty"),
        ("10:00:00 ERROR [org.example.Orders] (worker-2) no route", "no route"),
        ("10:00:00 ERROR c.e.Orders#12 trace_id=ab12 span_id=cd34 [save] lost", "[save] lost"),
        ("10:00:00 ERROR [order: 12] lost", "[order: 12] lost"),
        ("10:00:00 ERROR db.example.com: no route", "db.example.com: no route"),
        ("ERROR:shop.orders:no route", "no route"),
        ("2025-03-01 10:00:00,123 - shop - ERROR - no route", "no route"),
        ("[2025-03-01 10:00:00,123] ERROR in app: no route", "no route"),
        ("2025/03/01 10:00:00 [error] 7#7: *12 connect() failed", "connect() failed"),
        ("2025-03-01T10:00:00Z 0 [ERROR] [MY-010119] [Server] Aborting", "Aborting"),
        ("2025-03-01 10:00:00 UTC [77] ERROR:  deadlock detected", "deadlock detected"),
        ("10:00AM ERR main.go:12 > no route", "no route"),
        ("2025-03-01T10:00:00Z\terror\torders\tdb/save.go:12\tno route", "no route"),
        ("E1224 10:00:00.123456       1 watch.go:138] no route", "no route"),
        ("\x1b[31mERROR\x1b[0m no route", "no route"),
        ("2025/03/01 10:00:00 listening on :80", "listening on :80"),
        ("Job 7 went to ERROR state", "Job 7 went to ERROR state"),
        ('level=error msg="cannot \\"save\\"" err="no route"', 'cannot "save": no route'),
        ("level=error path=/x", "level=error path=/x"),
        ('{"level":"error","msg":"cannot save","error":"no route"}', "cannot save: no route"),
        ('{"level":50,"msg":"no route","err":{"message":"no route"}}', "no route"),
        ('{"level":"error","msg":"a\\u001b[2Jb"}', "ab"),
        ('{"@mt":"no route to {Host}","@l":"Error"}', "no route to {Host}"),
        ('{"level":"error","status":500}', '{"level":"error","status":500}'),
        ('{"level":"error","msg":"cut o', '{"level":"error","msg":"cut o'),
        ('2025-03-01T10:00:00Z stdout F {"level":"error","msg":"no route"}', "no route"),
        ('{"log":"10:00:00 ERROR no route\\n","stream":"stderr"}', "no route"),
    ],
)
def test_message(line, message):
    (event,) = events_of(line)
    assert (event.message, event.line) == (message, line)


@pytest.mark.parametrize("arrive", [separate, filtered, whole])
@pytest.mark.parametrize(("trace", "exception", "cause"), TRACES, ids=["java", "python", "node"])
class TestTraces:
    def test_joins_the_line_before_it(self, arrive, trace, exception, cause):
        (event,) = events_of(*arrive(f"ERROR save failed\n{trace}"))
        assert replace(event, frame="") == LogEvent(
            100, "shop", Level.ERROR, "save failed", exception, cause, "ERROR save failed"
        )

    def test_alone_it_is_an_error(self, arrive, trace, exception, cause):
        (event,) = events_of(*arrive(trace))
        assert (event.level, event.exception, event.cause) == (Level.ERROR, exception, cause)
        assert event.line == separate(trace)[0]

    def test_each_failure_counts_once(self, arrive, trace, exception, cause):
        events = events_of(*arrive(f"WARN retrying\n{trace}") * 3, pause=0)
        assert [(e.level, e.exception) for e in events] == [(Level.WARNING, exception)] * 3


@pytest.mark.parametrize("key", ["stack_trace", "exception", "exc_info", "err", "error"])
@pytest.mark.parametrize(("trace", "exception", "cause"), TRACES, ids=["java", "python", "node"])
def test_trace_in_a_json_field(key, trace, exception, cause):
    (event,) = events_of(json.dumps({"level": "error", "message": "save failed", key: trace}))
    assert (event.exception, event.cause) == (exception, cause)
    assert event.message.startswith("save failed")


def test_error_object_in_json():
    error = {"type": "RangeError", "message": "too deep"}
    (event,) = events_of(json.dumps({"level": 50, "msg": "render", "err": error}))
    assert (event.message, event.exception) == ("render: too deep", "RangeError")


@pytest.mark.parametrize("arrive", [separate, filtered, whole])
def test_go_panic_is_its_own_event(arrive):
    _, event = events_of("WARN slow", *arrive(GO))
    first = "panic: runtime error: invalid memory address"
    assert replace(event, frame="") == LogEvent(
        100.001, "shop", Level.ERROR, first, "panic", first, first
    )


def test_recovered_go_panic():
    (event,) = events_of("2025/03/01 10:00:00 http: panic serving: boom", *separate(GO)[3:])
    assert (event.level, event.exception) == (Level.ERROR, "panic")


@pytest.mark.parametrize(
    ("lines", "exception"),
    [
        (["ERROR failed: a.b.OuterException: nested is java.io.IOException: x"], "IOException"),
        (["ERROR [onError] GlobalExceptionHandler saw an Error"], None),
        (['Exception in thread "main" java.lang.OutOfMemoryError: heap'], "OutOfMemoryError"),
        (["Exception in thread Thread-1:", *separate(PYTHON)], "ValueError"),
        ([*separate(PYTHON)[:3], "socket.timeout: timed out"], "timeout"),
        (["ERROR save failed", "", "Check the link.", "java.io.IOException: x"], "IOException"),
    ],
)
def test_exception(lines, exception):
    assert [event.exception for event in events_of(*lines)] == [exception]


@pytest.mark.parametrize("trace", [JAVA, PYTHON, NODE], ids=["java", "python", "node"])
def test_traces_in_a_row_stay_apart(trace):
    assert len(events_of(*separate(trace) * 2)) == 2


def test_a_late_trace_is_not_joined():
    events = events_of("ERROR save failed", "ValueError: x", pause=2)
    assert [event.exception for event in events] == [None, "ValueError"]


def test_an_info_line_takes_only_a_trace_written_with_it():
    assert [e.level for e in events_of("INFO ignored", "ValueError: x")] == [Level.INFO]
    events = events_of("INFO served", "ValueError: x", pause=0.5)
    assert [e.level for e in events] == [Level.INFO, Level.ERROR]


def test_replicas_and_services_are_not_spliced():
    events = read_events(
        [
            LogLine(1.3, "shop", "KeyError: b", "pod-b"),
            LogLine(1.4, "shop", "ValueError: a", "pod-a"),
            LogLine(1.0, "shop", "ERROR first", "pod-a"),
            LogLine(1.2, "bank", "ERROR third", "pod-a"),
            LogLine(1.1, "shop", "ERROR second", "pod-b"),
        ]
    )
    assert [(event.message, event.exception) for event in events] == [
        ("first", "ValueError"),
        ("second", "KeyError"),
        ("third", None),
    ]


def test_orphan_frames_and_blank_lines_are_dropped():
    assert events_of("\tat a.B.c(B.java:1)", "", "  ", *separate(PYTHON)[1:3]) == []


def test_ordinary_lines_after_an_error_are_kept():
    events = events_of("ERROR save failed", "shutting down", "INFO bye")
    assert [event.message for event in events] == ["save failed", "shutting down", "bye"]


any_lines = st.sampled_from([line[0] for line in LINES] + separate(f"{JAVA}\n{PYTHON}\n{GO}"))


@quick
@given(st.lists(any_lines | st.text(), max_size=12), st.randoms(use_true_random=False))
def test_any_order_gives_the_same_events_by_time(texts, random):
    lines = [LogLine(at / 50, "shop", text) for at, text in enumerate(texts)]
    events = read_events(lines)
    assert read_events(random.sample(lines, len(lines))) == events
    assert [event.time for event in events] == sorted({event.time for event in events})
    assert all(event.message and "\n" not in event.line for event in events)


def test_a_traceback_is_joined_if_each_line_has_a_level_but_no_time():
    texts = ["no", "Traceback (most recent call last):", '  File "a.py", line 1', "KeyError: 'a'"]

    [event] = read_events(LogLine(1, "api", f"ERROR shop.rpc {text}") for text in texts)

    assert event.cause == "KeyError: 'a'"
