"""Where one trace's time went."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent_traces.model import MISSING, ROOT, SpanKind, Trace, TraceSpan
from opsagent_traces.visits import visits_in

CLIENT, SERVER = SpanKind.CLIENT, SpanKind.SERVER


def span(service, parent, offset, seconds, kind=SpanKind.UNKNOWN, name="work"):
    return TraceSpan(service, name, parent, offset, seconds, kind=kind)


def visits(*spans):
    return {visit.service: visit for visit in visits_in([Trace(time=0, id="1", spans=spans)])}


@pytest.mark.parametrize("skew", [0, -40, 40])
@pytest.mark.parametrize("kind", [CLIENT, SpanKind.UNKNOWN])
def test_parallel_calls_count_once_whatever_the_callees_clocks_say(skew, kind):
    web = visits(
        span("web", ROOT, 0, 10),
        span("web", 0, 1, 6, kind),
        span("web", 0, 2, 6, kind),
        span("a", 1, 2 + skew, 4),
        span("b", 2, 2 - skew, 5),
    )["web"]

    assert web.own_seconds == 3
    assert {hop.callee: hop.network_seconds for hop in web.hops} == {"a": 2, "b": 1}


@pytest.mark.parametrize("skew", [0, -40, 40])
def test_without_client_spans_there_is_own_time_but_no_gap(skew):
    web = visits(span("web", ROOT, 0, 10), span("a", 0, 1 + skew, 3), span("a", 0, 5 + skew, 3))

    assert web["web"].own_seconds == 4
    assert [hop.network_seconds for hop in web["web"].hops] == [None, None]


def test_a_consumer_is_not_waited_for():
    web = visits(
        span("web", ROOT, 0, 10, SERVER),
        span("web", 0, 1, 1, SpanKind.PRODUCER),
        span("mail", 1, 3, 60, SpanKind.CONSUMER),
        span("audit", 0, 3, 5, SpanKind.CONSUMER),
    )["web"]

    assert (web.own_seconds, [hop.network_seconds for hop in web.hops]) == (9, [None, None])


def test_a_callee_that_outlasts_its_caller_gives_no_gap():
    timed_out = visits(span("web", ROOT, 0, 10), span("web", 0, 1, 8, CLIENT), span("a", 1, 1, 30))
    unclear = visits(span("web", ROOT, 0, 10), span("a", 0, 1, 30))

    assert (timed_out["web"].own_seconds, timed_out["web"].hops[0].network_seconds) == (2, None)
    assert unclear["web"].own_seconds is None


def test_a_lost_client_span_does_not_become_own_time():
    found = visits(span("web", MISSING, 0, 10), span("a", MISSING, 1, 8))

    assert (found["web"].own_seconds, found["a"].own_seconds) == (None, 8)


def test_a_query_is_known_by_its_name_where_spans_have_no_kind():
    api = visits(
        span("api", ROOT, 0, 10, name="GET /orders/1234/items"),
        span("api", 0, 1, 6, name="SELECT orders"),
        span("api", 0, 7, 2, name="render"),
    )["api"]

    assert (api.operation, api.own_seconds) == ("GET /orders/{id}/items", 4)
    assert [call.operation for call in api.peer_calls] == ["SELECT orders"]


@given(st.data())
def test_own_time_lies_within_the_request_in_any_tree(data):
    times, kinds = st.floats(0, 100), st.sampled_from(SpanKind)
    spans = [
        data.draw(
            st.builds(span, st.sampled_from("abc"), st.integers(-2, n - 1), times, times, kinds)
        )
        for n in range(data.draw(st.integers(1, 12)))
    ]

    for visit in visits_in([Trace(time=0, id="1", spans=spans)]):
        assert visit.own_seconds is None or 0 <= visit.own_seconds <= visit.seconds
        assert all(hop.network_seconds is None or hop.network_seconds >= 0 for hop in visit.hops)
