import json
from collections import Counter

import pytest

from opsagent.plugin import Span, UsageError, Wanted
from opsagent_traces import feeds, files, formats
from opsagent_traces.model import ROOT, SpanKind, TraceSpan
from tests.plugins.traces.readers.examples import (
    HOUR,
    START,
    as_csv,
    as_jaeger,
    as_otlp,
    context,
    data_file,
    gaps,
    request,
    traffic,
)

HEADER = "trace_id,span_id,parent_id,service,operation,start,duration_seconds"
WRITERS = {
    "csv": as_csv,
    "jaeger": lambda spans: json.dumps(as_jaeger(spans)),
    "jaeger, one trace": lambda spans: json.dumps(as_jaeger(spans)["data"][0], sort_keys=True),
    "jaeger, a list": lambda spans: json.dumps(as_jaeger(spans)["data"], indent=2),
    "otlp": lambda spans: json.dumps(as_otlp(spans), indent=2),
    "otlp lines": lambda spans: "\n".join(json.dumps(as_otlp([span])) for span in spans[::-1]),
    "old otlp": lambda spans: json.dumps(as_otlp(spans, scopes="instrumentationLibrarySpans")),
    "tempo": lambda spans: json.dumps(as_otlp(spans, tempo=True)),
    "tempo v2": lambda spans: json.dumps({"trace": as_otlp(spans), "metrics": {}}),
}


@pytest.fixture
def feed_of(tmp_path):
    def opened(*texts):
        given = [data_file(tmp_path / f"spans{n}", text) for n, text in enumerate(texts)]
        assert all(map(feeds.is_span_file, given))
        [feed] = feeds.file_feeds(given)
        feed.notes = [gap.text for file in given for gap in file.notes()]
        return feed

    return opened


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_trace(feed_of, name):
    spans = request(START, failed=True)
    feed = feed_of(WRITERS[name](spans))

    [trace] = feed.read(Wanted(HOUR), context())

    assert (trace.id, trace.time, trace.query) == (spans[0].trace, START, "spans0")
    assert trace.spans == (
        TraceSpan("web", "GET /", ROOT, 0, 0.5, False, SpanKind.SERVER),
        TraceSpan("web", "call", 0, 0.125, 0.25, False, SpanKind.CLIENT, "api"),
        TraceSpan("api", "work", 1, 0.25, 0.0625, True, SpanKind.SERVER),
    )
    assert feed.extent == Span(START, START + 0.25)
    assert (feed.services(HOUR, context()), feed.notes) == ({"web", "api"}, [])


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"time": 1, "trace_id": "a", "span_id": "b", "service": "web", "duration_seconds": 1}',
        '{"traceID": "a", "spanID": "b", "operationName": "q", "spans": [{"name": "x"}]}',
        json.dumps({"data": json.dumps(as_jaeger(request(START)))}),
        json.dumps({"msg": "exported", "body": as_otlp(request(START))}),
        '{"resourceLogs": [{"scopeLogs": [{"logRecords": [{"traceId": "a", "spanId": "b"}]}]}]}',
        '{"batches": [1, 2], "msg": "done"}',
        '{"data": {"resultType": "matrix", "result": []}, "status": "success"}',
        "time,service,trace_id,span_id,duration_seconds,message\n1,web,a,b,1,hello",
    ],
)
def test_logs_and_metrics_are_not_claimed(tmp_path, text):
    assert not feeds.is_span_file(data_file(tmp_path / "spans.json", text))


@pytest.mark.parametrize(
    "text", [HEADER, '{"resourceSpans": []}', '{"data":[],"errors":null}', '{"data": null}']
)
def test_a_file_with_no_spans_is_no_error(feed_of, text):
    feed = feed_of(text)

    assert (feed.read(Wanted(HOUR), context()), feed.extent, feed.notes) == ([], None, [])


def test_a_trace_may_lie_in_several_files(feed_of):
    spans = request(START)
    feed = feed_of(WRITERS["otlp"](spans[:2]), WRITERS["tempo"](spans[1:]))

    [trace] = feed.read(Wanted(HOUR), context())

    assert [span.parent for span in trace.spans] == [ROOT, 0, 1]


def test_a_spreadsheets_table_with_statuses(feed_of):
    rows = ["t;a;;web;x;2023-11-14 22:13:20;0,5;200", "t;b;a;web;y;1700000001;1,25;503"]
    feed = feed_of(
        "\n".join([HEADER.replace(",", ";").replace("_", " ").title() + ";Status", *rows])
    )

    [trace] = feed.read(Wanted(HOUR), context())

    assert [(span.seconds, span.failed) for span in trace.spans] == [(0.5, False), (1.25, True)]


def test_a_table_without_errors_does_not_say_that_all_went_well(feed_of):
    [trace] = feed_of(f"{HEADER}\nt,a,,web,x,{START},1").read(Wanted(HOUR), context())

    assert trace.spans[0].failed is None


@pytest.mark.parametrize("name", ["csv", "jaeger", "otlp"])
def test_an_unreadable_span_is_counted_and_costs_only_itself(feed_of, name):
    spans = request(START)
    feed = feed_of(WRITERS[name]([*spans[:2], spans[2]._replace(start=0)]))

    assert len(feed.read(Wanted(HOUR), context())[0].spans) == 2
    assert "Skipped 1 unreadable record of 3" in feed.notes[0]


def test_json_that_is_cut_off_says_so(feed_of):
    with pytest.raises(UsageError, match="line 1: the JSON is cut off"):
        feed_of(WRITERS["otlp lines"](request(START)[:1])[:-20])


def test_one_resource_may_hold_megabytes(feed_of):
    text = json.dumps(as_otlp([span._replace(service="web") for span in traffic()]), indent=4)

    assert len(text) > 1_500_000
    assert len(feed_of(text).read(Wanted(HOUR), context())) == 902


def test_a_read_is_spread_and_filtered(feed_of):
    feed = feed_of(as_csv(traffic()))

    def read(*services, limit=100, **options):
        return feed.read(Wanted(HOUR, services, limit, options), context())

    quarters = Counter((trace.time - START) // 900 for trace in read())
    assert sorted(quarters) == [0, 1, 2, 3]
    assert (quarters.total(), min(quarters.values()) >= 24) == (100, True)
    assert [len(read(failed="1")), len(read(slower_than="2")), len(read(limit=0))] == [15, 9, 0]
    [rare] = read("rare")
    assert read(id=rare.id.upper()) == [rare]


def test_requests_that_come_in_turns_are_all_sampled(feed_of):
    spans = [span for n in range(200) for span in request(START + n, callee="ab"[n % 2])]

    traces = feed_of(as_csv(spans)).read(Wanted(HOUR, limit=100), context())

    assert 30 < sum(trace.involves("a") for trace in traces) < 70


def test_too_many_spans_leave_a_sample_of_whole_traces(feed_of, monkeypatch):
    monkeypatch.setattr(files, "_MAX_HELD_SPANS", 600)
    feed = feed_of(as_csv(sorted(traffic(), key=lambda span: span.operation)))

    traces = feed.read(Wanted(HOUR), read_context := context())

    assert 100 < len(traces) <= 200
    assert {len(trace.spans) for trace in traces} == {3}
    assert {(trace.time - START) // 600 for trace in traces} == set(range(6))
    assert "an even sample of" in gaps(read_context)


def test_one_read_gives_a_bounded_number_of_spans(feed_of, monkeypatch):
    monkeypatch.setattr(formats, "MAX_SPANS_PER_READ", 30)

    assert len(feed_of(as_csv(traffic())).read(Wanted(HOUR), read_context := context())) == 10
    assert "fewer were sampled" in gaps(read_context)


@pytest.mark.parametrize(
    ("header", "duration"),
    [
        (HEADER, "0,120"),
        ("TraceId,SpanId,ParentSpanId,ServiceName,SpanName,Timestamp,Duration (ms)", "120"),
        ("trace_id,span_id,parent_span_id,service.name,name,start_time,duration_ns", "1,2E+08"),
        (HEADER.replace("_seconds", "_us"), "120 ms"),
        (HEADER.removesuffix("_seconds"), "120 ms"),
    ],
)
def test_a_duration_reads_the_same_in_any_unit_and_under_usual_names(feed_of, header, duration):
    feed = feed_of(f"{header.replace(',', ';')}\nt;a;;cafe\u0301;load;{START};{duration}\n")

    [span] = feed.read(Wanted(HOUR), context())[0].spans

    assert (span.service, span.seconds) == ("caf\u00e9", pytest.approx(0.12))


def test_a_duration_without_a_unit_is_refused(feed_of):
    with pytest.raises(UsageError, match="line 2: the duration has no unit"):
        feed_of(f"{HEADER.removesuffix('_seconds')}\nt,a,,web,load,{START},120\n")
