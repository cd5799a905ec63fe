import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent_traces import formats
from opsagent_traces.formats import (
    MAX_SPANS_PER_TRACE,
    RawSpan,
    assemble,
    canonical_id,
    read_jaeger,
    read_otlp,
)
from opsagent_traces.model import MISSING, ROOT, SpanKind, Trace
from tests.plugins.traces.readers.examples import START, as_jaeger, as_otlp, request

SERVER, CLIENT = SpanKind.SERVER, SpanKind.CLIENT


def span(name, parent, at=0, seconds=1.0, service="web", kind=SpanKind.UNKNOWN, failed=False):
    return RawSpan("t", name, parent, service, name, START + at, seconds, failed, kind)


def parents(*spans):
    return [built.parent for built in assemble(spans, "").spans]


def test_a_lost_parent_is_not_a_root_and_a_repeat_counts_once():
    assert parents(span("a", ""), span("b", "lost", 1), span("b", "lost", 1)) == [ROOT, MISSING]


def test_a_circle_is_cut_at_its_earliest_span():
    assert parents(span("a", "c"), span("b", "a", 1), span("c", "b", 2)) == [MISSING, 0, 1]


def test_a_shared_id_makes_the_server_the_clients_child_despite_skew():
    assert parents(
        span("a", ""),
        span("b", "a", 1, service="api", kind=SERVER),
        span("b", "a", 2, kind=CLIENT),
        span("c", "b", 3, service="api"),
    ) == [ROOT, 2, 0, 1]


@pytest.mark.parametrize("seconds", [-5, 2**64 / 1e6, float("nan"), float("inf")])
def test_an_impossible_duration_lasts_until_the_last_child_ends(seconds):
    trace = assemble([span("a", "", 0, seconds), span("b", "a", 1, 2)], "")

    assert [built.seconds for built in trace.spans] == [3, 2]


def test_a_huge_trace_keeps_its_root_and_its_failure():
    many = [span(f"n{n}", "a", 1, 0.5) for n in range(3 * MAX_SPANS_PER_TRACE)]
    trace = assemble([*many, span("bad", "a", 2, 0.001, failed=True), span("a", "", 0, 9)], "")

    assert len(trace.spans) == MAX_SPANS_PER_TRACE
    assert (trace.spans[0].operation, trace.spans[-1].operation) == ("a", "bad")


_NAMES = st.sampled_from("abcde")
_SPANS = st.builds(
    span, _NAMES, _NAMES | st.just(""), st.integers(0, 3), st.floats(), st.sampled_from("xy"),
    st.sampled_from(SpanKind),
)  # fmt: skip


@given(st.lists(_SPANS, min_size=1, max_size=10))
def test_any_spans_make_a_forest_that_can_be_recorded(spans):
    trace = assemble(spans, "")

    for at in range(len(trace.spans)):
        for _ in trace.spans:
            at = trace.spans[at].parent if at >= 0 else at
        assert at in (ROOT, MISSING)
    assert min(built.seconds for built in trace.spans) >= 0
    assert Trace.model_validate_json(trace.model_dump_json()) == trace


@pytest.mark.parametrize(
    ("tags", "kind", "status", "failed"),
    [
        ({}, SERVER, 2, True),
        ({}, SERVER, 2.0, True),
        ({}, SERVER, "STATUS_CODE_OK", False),
        ({"otel.status_code": "ERROR"}, SERVER, None, True),
        ({"error": "false"}, SERVER, None, False),
        ({"error": "timeout"}, CLIENT, None, True),
        ({"http.status_code": 503}, SERVER, None, True),
        ({"http.response.status_code": "404", "error": True}, SERVER, 2, False),
        ({"http.response.status_code": "404"}, CLIENT, 2, True),
    ],
)
def test_what_counts_as_a_failure(tags, kind, status, failed):
    assert formats.has_failed(tags, kind, status) is failed


def test_a_peer_is_a_name_before_it_is_an_address():
    address = {"server.address": "db-1"}

    assert formats.peer_of(address, CLIENT) == "db-1"
    assert formats.peer_of(address, SERVER) == ""
    assert (
        formats.peer_of(address | {"db.system": "mysql", "db.name": "shop"}, CLIENT) == "mysql/shop"
    )


def test_every_spelling_of_an_id_is_the_same():
    assert set(map(canonical_id, ("FF", "0" * 30 + "ff", "AAAAAAAAAP8="))) == {"0" * 14 + "ff"}
    assert canonical_id("0" * 16) == canonical_id("AAAAAAAAAAA=") == canonical_id(None) == ""


def test_what_only_follows_is_not_awaited_and_a_link_is_no_parent():
    [trace] = as_jaeger(request(START))["data"]
    trace["spans"][2]["references"][0]["refType"] = "FOLLOWS_FROM"
    trace["spans"][0]["references"] = [{"refType": "FOLLOWS_FROM", "traceID": "1", "spanID": "2"}]
    trace["processes"]["p-api"]["tags"] = [{"key": "k8s.namespace.name", "value": "shop"}]

    read = assemble(read_jaeger(trace).spans, "")

    assert [(built.parent, built.kind) for built in read.spans] == [
        (ROOT, SERVER), (0, CLIENT), (1, SpanKind.CONSUMER)
    ]  # fmt: skip
    assert read.namespaces == {"api": "shop"}


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_NAMES, inner),
    max_leaves=4,
)


@given(st.data(), _JSON)
def test_a_damaged_field_costs_at_most_its_span(data, junk):
    [jaeger], otlp = as_jaeger(request(START))["data"], as_otlp(request(START))
    for fields in (jaeger["spans"][1], otlp["resourceSpans"][0]["scopeSpans"][0]["spans"][1]):
        fields[data.draw(st.sampled_from(sorted(fields)))] = junk

    for spans, problems in (read_jaeger(jaeger), read_otlp(otlp)):
        assert (len(spans), len(problems)) in ((3, 0), (2, 1))
        assert assemble(spans, "").spans
