"""Services that leave no spans, and samples with few traces."""

import pytest

from opsagent.plugin import Call
from opsagent_traces.model import ROOT, SpanKind, Trace, TraceSpan
from tests.plugins.traces.synthetic import ONSET, Behaviour, abnormal, sweep, traces, write_otlp


def web_calling_stock(failed, answers, peer="stock.shop.svc"):
    """Return traces that are healthy until the onset, and then behave as the arguments say."""
    sample = []
    for second in range(-1200, 900, 10):
        bad = failed and second >= 0
        spans = [
            TraceSpan("web", "GET /", ROOT, 0, 0.03, bad, SpanKind.SERVER),
            TraceSpan("web", "GET", 0, 0.005, 0.02, bad, SpanKind.CLIENT, peer),
        ]
        if answers or second < 0:
            spans.append(TraceSpan("stock", "GET /stock", 1, 0.006, 0.018, False, SpanKind.SERVER))
        sample.append(Trace(time=ONSET + second, id=f"{second + 10**6:032x}", spans=spans))
    return sample


def test_a_service_that_is_down_is_blamed_and_not_its_caller(investigate, tmp_path):
    sample = web_calling_stock(failed=True, answers=False)

    run = investigate("why does web fail?", *write_otlp(sample, tmp_path / "spans"))

    assert (run.report["verdict"], run.cause) == ("incident", ("stock", "errors"))
    [fact] = run.facts("stock", "errors")
    assert (fact["subtype"], fact["before"], fact["during"]) == ("unanswered-calls", 0, 1)
    assert fact["query"] == 'traces.jsonl: service="stock"'


def test_a_service_that_stops_sending_spans_is_still_called_and_is_not_called_normal():
    finding = sweep(web_calling_stock(failed=False, answers=False), metrics=False)

    assert not abnormal(finding)
    assert finding.calls == (Call("web", "stock"),)
    assert {fact.service for fact in finding.evidence} == {"web"}
    assert "no spans of stock after 11:59" in finding.gaps[-1].text


@pytest.mark.parametrize(
    ("answers", "peer", "call"), [(True, "stock.shop.svc", "to stock"), (False, "", "named GET")]
)
def test_a_call_that_fails_for_the_caller_alone_is_named(answers, peer, call):
    moved = abnormal(sweep(web_calling_stock(True, answers, peer)))

    assert moved["web", "errors"].statement.endswith(f"mostly on a failed call {call}")
    assert ("stock", "errors") not in moved


@pytest.mark.parametrize("fault", [Behaviour(own={"stock": 0.5}), Behaviour(failing={"stock": 1})])
def test_three_bad_requests_of_a_quiet_system_are_a_doubt(investigate, tmp_path, fault):
    sample = traces(fault, cover=(-1800, 270), every=90)

    run = investigate("what is wrong?", *write_otlp(sample, tmp_path / "spans"))

    assert (run.report["verdict"], run.cause[0]) == ("inconclusive", "stock")
    [doubt] = [fact for fact in run.report["evidence"] if fact["abnormal"]]
    assert doubt["statement"].endswith("in the last 3 sampled, too few to be sure")


@pytest.mark.parametrize("seed", range(20))
def test_a_quiet_and_noisy_system_raises_no_doubt(seed):
    usual = Behaviour(failing={"price": 0.05})
    sample = traces(usual=usual, cover=(-1800, 270), every=90, seed=seed, noise=1.0, stalls=0.1)

    assert not abnormal(sweep(sample, metrics=False))


@pytest.mark.parametrize(("share", "verdict"), [(0.02, "healthy"), (0.3, "inconclusive")])
def test_errors_that_were_always_common_are_a_doubt(investigate, tmp_path, share, verdict):
    sample = traces(usual=Behaviour(failing={"price": share}))

    run = investigate("what is wrong?", *write_otlp(sample, tmp_path / "spans"))

    assert run.report["verdict"] == verdict
    assert {fact["service"] for fact in run.report["evidence"] if fact["abnormal"]} <= {"price"}


@pytest.mark.parametrize("seed", range(10))
def test_sampling_around_chance_bursts_makes_no_incident(seed):
    usual = Behaviour(failing={"price": 0.04, "auth": 0.005})
    sample = traces(usual=usual, cover=(-1800, 1800), every=1, seed=seed, noise=0.8, stalls=0.03)

    assert not abnormal(sweep(sample, metrics=False))


@pytest.mark.parametrize("seed", range(5))
def test_a_part_of_the_requests_that_became_far_slower_is_found(seed):
    def one_bad_replica(rng):
        return Behaviour(own={"stock": 2 if rng.random() < 0.12 else 0.01})

    sample = traces(one_bad_replica, since=600, every=1, seed=seed)

    fact = abnormal(sweep(sample, metrics=False))["stock", "latency"]
    assert (fact.before, fact.during) == pytest.approx((0.012, 2), rel=0.3)
    assert fact.onset >= ONSET + 600


def test_one_pause_is_no_part_of_slow_requests():
    sample = traces(cover=(-4500, 1800), every=30)
    [paused] = traces(Behaviour(own={"stock": 3}), cover=(1750, 1751))
    held_up = [
        paused.model_copy(update={"id": f"{n:032x}", "time": paused.time + n / 10})
        for n in range(9)
    ]

    assert not abnormal(sweep(sample + held_up, metrics=False))


@pytest.mark.parametrize(
    ("absent", "verdict"),
    [((0, 0), "healthy"), ((1600, 1800), "inconclusive"), ((600, 840), "inconclusive")],
    ids=["never", "at the end", "for a while"],
)
def test_a_gate_fails_on_a_service_that_left_no_spans(investigate, tmp_path, absent, verdict):
    sample = traces(Behaviour(callees={"api": ["price"]}), since=absent[0], until=absent[1])

    run = investigate("is it ok?", *write_otlp(sample, tmp_path / "spans"), "--service", "stock")

    assert run.report["verdict"] == verdict, run.gaps


def test_n_plus_one_shows_in_a_sparse_sample_once_it_has_lasted():
    sample = traces(Behaviour(queries={"stock": 25}), cover=(-4500, 600), every=60)

    assert "multiplied from 1 to 25" in abnormal(sweep(sample))["stock", "calls"].statement


def test_a_brief_streak_of_other_calls_is_no_change():
    sample = traces(Behaviour(queries={"stock": 25}), cover=(-900, 60), every=6)

    assert not abnormal(sweep(sample))
