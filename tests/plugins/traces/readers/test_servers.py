"""Against a real Jaeger and Tempo, and stand-ins for a newer Jaeger and for Tempo."""

import json
import re
import time
from base64 import b64encode
from collections import Counter
from itertools import count

import pytest
import requests

from opsagent.plugin import Scope, SourceError, Span, Status, Wanted
from opsagent_traces import feeds
from opsagent_traces.model import ROOT, SpanKind, TraceSpan
from tests.plugins.traces.readers.examples import (
    HOUR,
    START,
    as_otlp,
    as_zipkin,
    context,
    data_file,
    gaps,
    live,
    request,
    traffic,
)
from tests.plugins.traces.readers.fake_jaeger import FakeJaeger
from tests.plugins.traces.readers.fake_tempo import FakeTempo
from tests.support.jaeger import jaeger
from tests.support.stand_ins import serving
from tests.support.tempo import tempo

ODD_NAME = 'a" } || { "订单\\&x=1'
ODD = request(START - 5000, callee=ODD_NAME)
BY_TENANT = {"a": request(START + 1), "b": request(START + 2, callee="other")}


@pytest.fixture(scope="module")
def real_jaeger(tmp_path_factory):
    with jaeger(tmp_path_factory.mktemp("jaeger")) as server:
        server.push(as_zipkin(traffic() + ODD))
        yield server


@pytest.fixture(scope="module")
def real_tempo(tmp_path_factory):
    with tempo(tmp_path_factory.mktemp("tempo")) as server:
        server.push(as_otlp(traffic() + ODD))
        yield server


def without_v3(request):
    """Jaeger used to answer an unknown path with its UI."""
    if lacking := request.path.startswith("/api/v3/"):
        request.answer(200, "<!doctype html><title>Jaeger UI</title>")
    return lacking


def is_search(request):
    return bool(re.search("limit=|num_traces=", request.path))


@pytest.fixture(
    params=["jaeger", "jaeger without v3", "jaeger with only v3", "tempo", "fake tempo"]
)
def server(request):
    if request.param == "jaeger":
        yield "jaeger", request.getfixturevalue("real_jaeger").url
    elif request.param == "jaeger without v3":
        with relay(request.getfixturevalue("real_jaeger").url, without_v3) as url:
            yield "jaeger", url
    elif request.param == "jaeger with only v3":
        with serving(FakeJaeger(traffic() + ODD).respond) as url:
            yield "jaeger", url
    elif request.param == "tempo":
        yield "tempo", request.getfixturevalue("real_tempo").url
    else:
        with serving(FakeTempo({None: traffic() + ODD}).respond) as url:
            yield "tempo", url


@pytest.fixture
def read(server):
    [feed] = live(*server)
    return lambda *services, span=HOUR, limit=96, **options: feed.read(
        Wanted(span, services, limit, options), context()
    )


def test_the_sample_covers_the_span_and_the_rare_services(read):
    traces = read()

    quarters = Counter((trace.time - START) // 900 for trace in traces)
    assert 85 <= len({trace.id for trace in traces}) == len(traces) <= 96
    assert min(quarters[n] for n in range(4)) >= 18
    assert {s.service for trace in traces for s in trace.spans} == {"web", "api", "rare", "cron"}


def test_a_trace_arrives_whole_and_can_be_found_again(read):
    [trace] = read("rare")

    assert (trace.id, trace.time) == (request(START + 1000, "web", "rare")[0].trace, START + 1000)
    assert trace.spans == (
        TraceSpan("web", "GET /", ROOT, 0, 0.5, False, SpanKind.SERVER),
        TraceSpan("web", "call", 0, 0.125, 0.25, False, SpanKind.CLIENT, "api"),
        TraceSpan("rare", "work", 1, 0.25, 0.0625, False, SpanKind.SERVER),
    )
    found = requests.get(trace.query, timeout=10).text
    assert trace.id.lstrip("0") in found or b64encode(bytes.fromhex(trace.id)).decode() in found
    assert [again.spans for again in read(id=trace.id.upper())] == [trace.spans]
    assert read(id="abc123") == read(id="../services") == read("nobody") == []


def test_a_burst_of_hidden_failures_and_the_slow_traces_are_all_found(read):
    assert [trace.spans[2].failed for trace in read(failed="1")] == [True] * 15
    assert [trace.spans[0].seconds for trace in read(slower_than="2")] == [3] * 9


def test_a_services_name_stays_text(read):
    traces = read(ODD_NAME, span=Span(START - 6000, HOUR.end))

    assert [trace.id for trace in traces] == [ODD[0].trace]


def relay(upstream, intercept):
    def respond(request):
        if not intercept(request):
            answer = requests.get(upstream + request.path, timeout=60)
            request.answer(answer.status_code, answer.text)

    return serving(respond)


@pytest.mark.parametrize("fault", ["refuses", "misshapen", "hangs"])
def test_one_failing_search_costs_only_its_slice(server, fault):
    searches = count()

    def intercept(request):
        if not is_search(request) or next(searches) != 8:
            return False
        if fault == "hangs":
            request.hang()
        else:
            request.answer(400 if fault == "refuses" else 200, {"odd": 1})
        return True

    with relay(server[1], intercept) as url:
        [feed] = live(server[0], url)
        read_context = context(10 if fault == "hangs" else 60)
        traces = feed.read(Wanted(HOUR, ("web",), 24), read_context)

    assert len(traces) >= 20
    assert [(gap.partial, gap.text[:5]) for gap in read_context.gaps] == [(True, "1 of ")]


def test_a_server_that_refuses_every_search_is_an_error_and_is_left_alone(server):
    refused = []

    def intercept(request):
        if is_search(request):
            refused.append(request.answer(403, "forbidden"))
        return is_search(request)

    with relay(server[1], intercept) as url, pytest.raises(SourceError, match=r"403.*_TOKEN"):
        live(server[0], url)[0].read(Wanted(HOUR, ("web", "api", "rare"), 100), context())

    assert len(refused) <= 16


def test_doctor_tells_traces_from_none_and_from_a_wrong_address(server):
    def checked(url, start):
        scope = Scope(start=start, end=start + 3600, baseline_start=start - 60, timezone="UTC")
        [found] = feeds.check_feeds(live(server[0], url), scope, context())
        return found

    good, idle = checked(server[1], START), checked(server[1], START + 9000)
    wrong = checked(server[1] + "/api/nothing", START)

    assert (good.status, idle.status, wrong.status) == (Status.OK, Status.WARNING, Status.FAULT)
    assert "5 services" in good.text
    assert {"web", "api"} <= set(good.services)
    assert "no traces in the window" in idle.text
    assert f"OPSAGENT_{server[0].upper()}_URL" in wrong.fix


def test_jaegers_traces_of_itself_are_left_out(real_jaeger):
    give_up = time.monotonic() + 60
    while "jaeger-query" not in requests.get(f"{real_jaeger.url}/api/services", timeout=10).text:
        assert time.monotonic() < give_up
        time.sleep(0.1)
    [feed] = live("jaeger", real_jaeger.url)

    assert feed.read(Wanted(Span(time.time() - 10, time.time() + 1)), context()) == []


def test_a_saved_answer_of_jaeger_reads_as_the_server_does(real_jaeger, tmp_path):
    [asked] = live("jaeger", real_jaeger.url)[0].read(Wanted(HOUR, ("rare",)), context())
    file = data_file(tmp_path / "saved.json", requests.get(asked.query, timeout=10).text)

    assert feeds.is_span_file(file)
    assert feeds.file_feeds([file])[0].read(Wanted(HOUR), context())[0].spans == asked.spans


def test_hundreds_of_services_take_a_bounded_number_of_requests(tmp_path):
    busy = [span for n in range(400) for span in request(START + 9 * n, "gate", f"s{n % 20}")]
    jobs = [span for n in range(150) for span in request(START + 20 * n, f"job{n}", f"db{n}")]
    asked = []
    with jaeger(tmp_path) as real, relay(real.url, lambda http: asked.append(http.path)) as url:
        real.push(as_zipkin(busy + jobs))
        traces = live("jaeger", url)[0].read(Wanted(HOUR, limit=200), read_context := context())

    assert len(asked) <= 123
    assert sum(trace.involves("gate") for trace in traces) > 120
    assert "was not searched for traces of" in gaps(read_context)


@pytest.fixture(params=["tempo", "fake tempo"])
def two_tenants(request, tmp_path):
    if request.param == "fake tempo":
        with serving(FakeTempo(BY_TENANT).respond) as url:
            yield url
        return
    with tempo(tmp_path, tenants=True) as server:
        for tenant, spans in BY_TENANT.items():
            server.push(as_otlp(spans), tenant)
        yield server.url


def test_each_tenant_is_asked_on_its_own(two_tenants):
    feeds = live("tempo", two_tenants, tenant="a|b")
    by_tenant = [feed.read(Wanted(HOUR, limit=5), context()) for feed in feeds]

    callees = [[trace.spans[2].service for trace in traces] for traces in by_tenant]
    assert callees == [["api"], ["other"]]
    assert feeds[1].name.endswith("(tenant b)")


def test_jaeger_gets_its_tenant_in_its_own_header():
    def respond(request):
        request.answer(200, {"services": [request.headers["x-tenant"]]})

    with serving(respond) as url:
        assert live("jaeger", url, tenant="a")[0].services(HOUR, context()) == {"a"}


def test_a_jaeger_with_both_apis_is_read_through_version_3(real_jaeger):
    asked = []
    with relay(real_jaeger.url, lambda http: asked.append(http.path)) as url:
        [feed] = live("jaeger", url)
        [trace] = feed.read(Wanted(HOUR, ("rare",)), context())
        assert feed.read(Wanted(HOUR, options={"id": trace.id}), context())
        assert feed.read(Wanted(HOUR, ("web",), options={"slower_than": "2"}), context())

    assert all(path.startswith("/api/v3/") for path in asked)


def test_failures_are_found_where_version_3_ignores_tags(real_jaeger):
    newer = FakeJaeger(traffic(), reads_attributes=False)

    def version_3(http):
        return http.path.startswith("/api/v3/") and not newer.respond(http)

    with relay(real_jaeger.url, version_3) as url:
        traces = live("jaeger", url)[0].read(Wanted(HOUR, (), 96, {"failed": "1"}), context())

    assert len(traces) == 15


def test_cassandra_is_not_asked_for_tags_and_a_duration_together():
    spans = [
        span
        for n in range(8)
        for span in request(START + 400 * n, "api", seconds=3 if n % 2 else 0.5, failed=n < 4)
    ]
    wanted = Wanted(HOUR, ("api",), 20, {"failed": "1", "slower_than": "2"})
    with serving(FakeJaeger(spans, "cassandra").respond) as url:
        traces = live("jaeger", url)[0].read(wanted, read_context := context())

    assert ([trace.time - START for trace in traces], gaps(read_context)) == ([400, 1200], "")


def test_failures_that_no_tag_finds_are_taken_from_a_plain_sample():
    spans = [span for n in range(60) for span in request(START + 50 * n, failed=n % 10 == 0)]
    with serving(FakeJaeger(spans, "clickhouse").respond) as url:
        wanted = Wanted(HOUR, ("api",), 20, {"failed": "1"})
        traces = live("jaeger", url)[0].read(wanted, read_context := context())

    assert [trace.spans[2].failed for trace in traces] == [True] * 6
    assert "only those among 60 sampled traces" in gaps(read_context)


@pytest.mark.parametrize(
    ("status", "ending", "problem"),
    [
        (
            200,
            '{"error": {"message": "storage is down"}}',
            r"broke off its answer \(storage is down",
        ),
        (200, '{"result": {"resourceSp', "cut off"),
        (404, "", "answered 404"),
    ],
)
def test_a_broken_stream_or_a_bare_404_is_not_taken_for_no_traces(status, ending, problem):
    first = json.dumps({"result": as_otlp(request(START + 1))})

    def respond(http):
        if http.path == "/api/v3/services":
            return http.answer(200, {"services": ["web"]})
        return http.answer(status, f"{first}\n{ending}" if ending else "404 page not found")

    with serving(respond) as url, pytest.raises(SourceError, match=problem):
        live("jaeger", url)[0].read(Wanted(HOUR), context())


@pytest.mark.parametrize("has_parent_id", [True, False])
def test_a_span_that_follows_from_another_is_not_waited_for(has_parent_id):
    document = as_otlp(spans := request(START + 1))
    written = [s for r in document["resourceSpans"] for s in r["scopeSpans"][0]["spans"]]
    [work] = [span for span in written if span["name"] == "work"]
    reference = {"key": "opentracing.ref_type", "value": {"stringValue": "follows_from"}}
    work["links"] = [{"traceId": spans[1].trace, "spanId": spans[1].id, "attributes": [reference]}]
    work["parentSpanId"] *= has_parent_id

    def respond(http):
        http.answer(200, {"services": []} if "services" in http.path else {"result": document})

    with serving(respond) as url:
        [trace] = live("jaeger", url)[0].read(
            Wanted(HOUR, options={"id": spans[0].trace}), context()
        )

    assert (trace.spans[2].parent, trace.spans[2].kind) == (1, SpanKind.CONSUMER)
