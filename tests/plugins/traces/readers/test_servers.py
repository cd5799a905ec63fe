"""Against a real Jaeger, and a stand-in for Tempo."""

import time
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
    as_zipkin,
    context,
    data_file,
    gaps,
    live,
    request,
    traffic,
)
from tests.plugins.traces.readers.fake_tempo import FakeTempo
from tests.support.jaeger import jaeger
from tests.support.stand_ins import serving

ODD_NAME = 'a" } || { "订单\\&x=1'
ODD = request(START - 5000, callee=ODD_NAME)


@pytest.fixture(scope="module")
def real_jaeger(tmp_path_factory):
    with jaeger(tmp_path_factory.mktemp("jaeger")) as server:
        server.push(as_zipkin(traffic() + ODD))
        yield server


@pytest.fixture(params=["jaeger", "tempo"])
def server(request):
    if request.param == "jaeger":
        yield "jaeger", request.getfixturevalue("real_jaeger").url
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
    assert trace.id.lstrip("0") in requests.get(trace.query, timeout=10).text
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
        if "limit=" not in request.path or next(searches) != 8:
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
        if "limit=" in request.path:
            refused.append(request.answer(403, "forbidden"))
        return "limit=" in request.path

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

    assert len(asked) <= 122
    assert sum(trace.involves("gate") for trace in traces) > 120
    assert "was not searched for traces of" in gaps(read_context)


def test_each_tenant_is_asked_on_its_own():
    tempo = FakeTempo({"a": request(START + 1), "b": request(START + 2, callee="other")})
    with serving(tempo.respond) as url:
        feeds = live("tempo", url, tenant="a|b")
        by_tenant = [feed.read(Wanted(HOUR, limit=5), context()) for feed in feeds]

    callees = [[trace.spans[2].service for trace in traces] for traces in by_tenant]
    assert callees == [["api"], ["other"]]
    assert feeds[1].name.endswith("(tenant b)")


def test_jaeger_gets_its_tenant_in_its_own_header():
    def respond(request):
        request.answer(200, {"data": [request.headers["x-tenant"]]})

    with serving(respond) as url:
        assert live("jaeger", url, tenant="a")[0].services(HOUR, context()) == {"a"}
