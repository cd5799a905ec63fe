"""trace-agent, tested through the whole command."""

import re

import pytest

from tests.plugins.traces.synthetic import Behaviour, traces, write_otlp
from tests.support.scripted_model import calling, restated, sound_finding
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION


@pytest.fixture
def ask(investigate, tmp_path, three_rounds):
    def run(fault):
        found = traces(fault, cover=(-1200, 900), every=10)
        return investigate("why is web slow?", *write_otlp(found, tmp_path / "spans"))

    return run


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Behaviour(own={"api": 0.3}), ("api", "latency")),
        (Behaviour(network={"api": 0.3}), ("api", "network")),
        (Behaviour(network={"price": 0.3}), ("price", "network")),
        (Behaviour(query_seconds={"stock": 0.3}), ("stock", "latency")),
        (Behaviour(queries={"stock": 100}), ("stock", "latency")),
        (Behaviour(failing={"price": 0.4}), ("price", "errors")),
    ],
)
def test_traces_alone_find_the_cause(ask, fault, cause):
    run = ask(fault)

    assert (run.report["verdict"], run.cause) == ("incident", cause)
    assert "looked normal" not in run.report["summary"]


def test_traces_alone_can_show_health(ask):
    assert ask(None).report["verdict"] == "healthy"


def test_the_demos_traces_agree_with_its_metrics(investigate):
    run = investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS)

    [own] = run.facts("order-service", "own-time")
    assert "at 22:03" in own["statement"]
    assert own["id"] in run.report["suspects"][0]["evidence"]
    moved = [f for f in run.report["evidence"] if f["agent"] == "trace-agent" and f["abnormal"]]
    assert moved == [own]


def test_a_model_finds_a_trace_and_opens_it(ask, model):
    def open_the_first(asked):
        return calling("break_down_trace", trace_id=re.search(r"trace (\w+)", asked.results[-1])[1])

    search = calling("find_traces", service="api", failed=True)
    model.script("trace-agent", search, open_the_first, sound_finding)
    model.script("summary", lambda asked: {"conclusion": restated(asked)})

    ask(Behaviour(failing={"price": 0.4}))

    found, opened = model.asked("trace-agent")[-1].results
    assert found.count("api GET /api took") == 5
    [began] = [line for line in found.splitlines() if "began here" in line]
    assert "price GET /price took" in began
    assert "1 call to postgres" in found
    assert began.split()[0] in opened.splitlines()[0], "it is not shown twice"
    assert "api GET /api took" in opened


def test_a_model_can_ask_for_slow_requests_alone(ask, model):
    searches = [calling("find_traces", service="api", slower_than=n) for n in (1, 100)]
    model.script("trace-agent", *searches, sound_finding)
    model.script("summary", lambda asked: {"conclusion": restated(asked)})

    ask(lambda rng: Behaviour(own={"api": 5} if rng.random() < 0.3 else {}))

    slow, none = model.asked("trace-agent")[-1].results
    assert (slow.count("api GET /api took"), none.count("took")) == (5, 0)


def test_a_model_compares_operations_and_cannot_invent_a_trace(ask, model):
    steps = calling("compare_operations", service="api"), calling("break_down_trace", trace_id="ab")
    model.script("trace-agent", *steps, sound_finding)
    model.script("summary", lambda asked: {"conclusion": restated(asked)})

    run = ask(Behaviour(own={"api": 0.3}))

    [compared] = [fact for fact in run.facts("api", "own-time") if "GET /api" in fact["measure"]]
    assert (compared["tool"], compared["abnormal"]) == ("compare_operations", True)
    assert "There is no such trace" in model.asked("trace-agent")[-1].results[1]
