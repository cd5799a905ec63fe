"""What a model is shown is whole, and labelled honestly."""

import pytest

from opsagent.agents.briefing import state_of
from opsagent.domain.evidence import Counts, Evidence
from tests.support.scripted_model import calling, sound_finding

LONG = (
    "ERROR Servlet.service() for servlet [dispatcherServlet] in context with path [] threw "
    "exception [Request processing failed; nested exception is of the kind that the framework "
    "wraps twice over] with this root cause: No instances available for stock-keeper"
)


@pytest.fixture
def ask(investigate, telemetry):
    telemetry.service("api", error_ratio=0.2).log("api", "INFO ok", 5)
    return lambda: investigate("why is api failing?", *telemetry.flags()).report


@pytest.mark.parametrize(
    ("statement", "before", "during", "count", "state"),
    [
        ("stayed near 19 s", 21, 19, None, "normal"),
        ("was mostly near 19 s, with a peak of 278 s", 21, 19, None, "unclear"),
        ("was 28 s (against 48 ms before)", 0.048, 28, None, "SUSPICIOUS"),
        ("was 0.04% (against 0.001% before)", 1e-5, 4e-4, 2, "unclear"),
    ],
)
def test_a_fact_that_passed_no_test_is_labelled_by_its_figures(
    statement, before, during, count, state
):
    figures = {"before": before, "during": during, "counts": count and Counts(count=count)}
    names = {"service": "api", "signal": "latency", "measure": "p99", "unit": "seconds"}
    fact = Evidence(statement=statement, abnormal=False, query="q", **figures, **names)

    assert state_of(fact) == state


def test_a_long_line_keeps_its_end_and_a_model_sees_its_middle(ask, telemetry, model):
    telemetry.log("api", LONG, 10, since=0)

    [fact] = [fact for fact in ask()["evidence"] if fact["signal"] == "log-pattern"]

    assert 'available for stock-keeper" is new' in fact["statement"]
    assert "Request processing failed" in model.asked("summary")[0].text


def test_a_steady_failure_is_not_called_normal(ask, telemetry, model):
    telemetry.log("api", "WARN upstream is late", 2)
    model.script("log-agent", calling("search_logs", service="api", keyword="late"), sound_finding)

    ask()

    assert 'api found: "upstream is late", with any' in model.asked("log-agent")[-1].results[0]


@pytest.mark.parametrize(("words", "dropped"), [(100, 0), (400, 1)])
def test_a_task_keeps_its_end_and_a_cut_is_counted(ask, model, words, dropped):
    task = {"agent": "metric-agent", "instruction": "Look " * words + "at the pool."}
    model.script("planner", {"tasks": [task]})
    model.script(
        "summary", lambda asked: {"conclusion": asked.sentence("api began to fail.", "error rate")}
    )

    report = ask()

    assert "Look at the pool.\n" in model.asked("metric-agent")[0].text
    assert report["model"]["dropped_sentences"] == dropped


def test_a_worker_is_told_whose_overview_it_has_and_gets_all_the_neighbours(ask, telemetry, model):
    callees = [f"store{letter}" for letter in "abcdefgh"]
    for callee in callees:
        telemetry.service(callee).call("api", callee)
    model.script("metric-agent", calling("get_neighbours", service="api"), sound_finding)

    ask()

    first, last = model.asked("metric-agent")
    assert "That is your whole overview of api." in first.text
    assert all(f"{callee} normal: p99" in last.text for callee in callees)
