"""What the sweep reports, and what it must not."""

import pytest

from opsagent.plugin import Call, Feed, ListFeed, SourceError
from tests.plugins.traces.synthetic import ONSET, SCOPE, Behaviour, abnormal, sweep, traces

pytestmark = pytest.mark.slow


SLOW_API = Behaviour(own={"api": 0.3})


def only(finding, service, signal):
    assert list(abnormal(finding)) == [(service, signal)]
    return abnormal(finding)[service, signal]


def test_own_time_is_put_down_to_one_service_despite_skew():
    sample = traces(SLOW_API, noise=0, skew={"api": 2.0, "stock": -3.0})

    finding = sweep(sample)

    fact = only(finding, "api", "own-time")
    assert (round(fact.before, 3), round(fact.during, 3)) == (0.01, 0.3)
    assert "GET /api" in fact.statement
    assert (fact.onset, fact.ended) == (ONSET, None)
    assert fact.strength == pytest.approx(30.1)  # log(305 / 15) in spreads of 10%
    assert len(fact.trace_ids) == 3
    assert {*fact.trace_ids} <= {trace.id for trace in sample if trace.time >= ONSET}
    assert {Call("web", "api"), Call("stock", "postgres")} <= {*finding.calls}
    normal = [(f.service, f.signal) for f in finding.evidence if not f.abnormal]
    assert len(normal) == len(set(normal)) == 8
    assert {signal for _, signal in normal} == {"own-time", "network"}


@pytest.mark.parametrize(("since", "until"), [(-800, 9e9), (1500, 9e9), (300, 900)])
@pytest.mark.parametrize("first", [-4500, -900], ids=["baseline", "no baseline"])
def test_the_onset_may_be_anywhere(since, until, first):
    sample = traces(SLOW_API, since=since, until=until, cover=(first, 1800))

    fact = only(sweep(sample), "api", "own-time")

    assert fact.onset == pytest.approx(ONSET + since, abs=20)
    assert fact.ended == (pytest.approx(ONSET + until, abs=20) if until < 9e9 else None)


def test_few_traces_give_less_strength_and_their_reach_is_told():
    few = sweep(traces(SLOW_API, cover=(-120, 60), every=10))

    assert only(few, "api", "own-time").strength < 20
    assert "cover only 11:58 to 12:00" in few.gaps[0].text


def test_nothing_is_said_where_there_is_nothing_to_compare():
    none, three = (sweep(traces(cover=cover)) for cover in [(-4500, -1000), (0, 18)])

    assert (none.has_data, none.gaps[0].text[:19]) == (False, "There are no traces")
    assert (three.evidence, three.gaps[0].text) == ((), "Too few traces to compare: 3 traces.")


def mixed(reports, report_seconds=0.4):
    def draw(rng):
        report = Behaviour(own={"api": report_seconds}, operation={"api": "GET /report"})
        return report if rng.random() < reports else Behaviour()

    return draw


@pytest.mark.parametrize("before", [0, 0.1])
def test_more_of_a_slow_operation_is_no_slowdown(before):
    assert not abnormal(sweep(traces(mixed(0.9), usual=mixed(before))))


def test_one_rare_operation_that_slows_down_is_named():
    fact = only(sweep(traces(mixed(0.15, 0.4), usual=mixed(0.15, 0.02))), "api", "own-time")

    assert fact.statement.endswith("in GET /report")
    assert fact.during == pytest.approx(0.4, rel=0.2)


def test_one_slow_replica_shows_in_the_tail():
    sample = traces(lambda rng: SLOW_API if rng.random() < 0.3 else Behaviour())

    assert only(sweep(sample), "api", "own-time").measure == "p90 own time"


@pytest.mark.parametrize(
    ("service", "edges"),
    [
        ("api", {"web → api", "api → stock", "api → price"}),
        ("stock", {"api → stock"}),
        ("web", {"web → api", "web → auth"}),
    ],
)
def test_a_delay_is_put_down_to_the_service_that_the_slow_edges_share(service, edges):
    fact = only(sweep(traces(Behaviour(network={service: 0.2}))), service, "network")

    assert {*fact.statement.split(", on ")[1].replace(" and ", ", ").split(", ")} == edges


def test_a_slow_database_is_named_and_is_not_own_time():
    fact = only(sweep(traces(Behaviour(query_seconds={"stock": 0.5}))), "stock", "peer-time")

    assert ("postgres" in fact.measure, round(fact.before, 3), fact.rose) == (True, 0.002, True)


def test_errors_are_reported_where_they_begin():
    sample = traces(Behaviour(failing={"stock": 0.3}))

    fact = only(sweep(sample), "stock", "errors")

    assert fact.during == pytest.approx(0.3, abs=0.07)
    assert all(t.spans[0].failed for t in sample if t.id in fact.trace_ids)


@pytest.mark.parametrize(
    ("fault", "service", "statement"),
    [
        (
            Behaviour(queries={"stock": 30}),
            "stock",
            "postgres (SELECT items) multiplied from 1 to 30",
        ),
        (
            Behaviour(callees={"api": ["stock"] + ["price"] * 8}),
            "api",
            "price multiplied from 1 to 8",
        ),
        (Behaviour(callees={"api": ["stock"]}), "api", "price vanished"),
        (Behaviour(callees={"auth": ["ldap"]}), "auth", "ldap appeared"),
    ],
)
def test_calls_that_changed(fault, service, statement):
    fact = only(sweep(traces(fault)), service, "calls")

    assert fact.statement.startswith(f"calls to {statement}")
    assert fact.onset == ONSET


def test_a_rare_call_that_a_sample_lacks_has_not_vanished():
    def sometimes(rng):
        return Behaviour(callees={"auth": ["ldap"]} if rng.random() < 0.03 else {})

    assert not abnormal(sweep(traces(Behaviour(), usual=sometimes)))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "style",
    [{"noise": 1.0}, {"stalls": 0.15}, {"noise": 0.6, "stalls": 0.2, "cover": (-200, 200)}],
    ids=["noisy", "heavy-tailed", "few"],
)
def test_no_false_alarm(style, seed):
    def usual(rng):
        queries = {"stock": rng.randrange(6)}
        return Behaviour(failing={"price": 0.02}, own={"auth": 0.1}, queries=queries)

    assert not abnormal(sweep(traces(usual=usual, seed=seed, every=12, **style), metrics=False))


def test_a_sweep_makes_three_bounded_reads_and_survives_a_feed_that_fails():
    asked = []

    class Watched(ListFeed):
        def read(self, wanted, context):
            asked.append(wanted)
            return super().read(wanted, context)

    class Down(Feed):
        name = "another"

        def read(self, wanted, context):
            raise SourceError("It is down.")

    finding = sweep((), feeds=[Down(), Watched("a list", traces(SLOW_API))])

    only(finding, "api", "own-time")
    assert [(wanted.limit, wanted.options) for wanted in asked] == [(250, {}), (100, {}), (150, {})]
    with pytest.raises(SourceError):
        sweep((), SCOPE, feeds=[Down()])
