"""Ready-made samples, and what a conversation carries from one question to the next."""

import io
import statistics
from datetime import UTC

import pytest
from rich.console import Console

from opsagent.conversation.state import InMemoryStore
from opsagent.domain.answer import Measurement
from opsagent.render.answer import measurement_view, query_lines
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION, ONSET


@pytest.fixture
def ask(query, telemetry, monkeypatch):
    """One conversation."""
    memory_store = InMemoryStore()
    monkeypatch.setattr("opsagent.app.conversation.memory_store", lambda *_: memory_store)
    telemetry.service("api", error_ratio=0.2, requests_per_second=500, latency_p99_seconds=2)
    telemetry.service("mail").log("api", "ERROR [red]lock\x1b[2J {n}", 30, since=0)
    flags = (*telemetry.flags()[:2], "--now", int(telemetry.end))
    return lambda text: query(text, *flags)


def column(telemetry, metric):
    return [value for _, *key, value in telemetry.rows if key == ["api", metric]]


def gist(part):
    return [(figure["service"], figure["measure"]) for figure in part["figures"]]


def test_samples_become_the_number_that_the_definition_names(ask, telemetry):
    p99 = column(telemetry, "latency_p99_seconds")
    ratios, traffic = column(telemetry, "error_ratio"), column(telemetry, "requests_per_second")

    [median] = ask("p99 of api")["figures"]

    assert median["value"] == pytest.approx(statistics.median(p99))
    assert median["definition"].startswith(f"the median of {len(p99)} samples")
    assert ask("peak p99 of api")["figures"][0]["value"] == pytest.approx(max(p99))
    failed = ask("error rate of api")["figures"][0]["value"]
    assert failed == pytest.approx(statistics.fmean(ratios, traffic))
    served = ask("how many requests did api serve")["figures"][0]["value"]
    assert served == pytest.approx(30 * sum(traffic), rel=0.01)
    assert ask("how many error lines did api log")["figures"][0]["value"] == len(telemetry.lines)


def test_follow_ups_change_only_what_they_name(ask):
    first = ask("peak p99 of api between 11:00 and 11:30")
    other = ask("and the mail service?")
    cpu = ask("and CPU?")
    later = ask("what about the last 10 minutes?")

    assert gist(other) == [("mail", "peak p99 latency")]
    assert gist(cpu) == gist(later) == [("mail", "peak CPU")]
    starts = [part["measurements"][0]["start"][11:16] for part in (first, other, cpu, later)]
    assert starts == ["11:00", "11:00", "11:00", "12:20"]


def test_it_is_the_leader_of_a_ranking_and_then_its_window(ask):
    ask("which service had the most errors between 12:00 and 12:10?")
    part = ask("what was its p99 then?")
    assert gist(part) == [("api", "p99 latency")]
    assert part["measurements"][0]["end"][11:16] == "12:10"


@pytest.mark.parametrize("question", ["and billing?", "p99 of billing-service", "那库存服务呢"])
def test_an_unknown_service_never_gets_the_last_ones_number(ask, question):
    ask("p99 of api")
    part = ask(question)
    assert (part["outcome"], part["figures"]) == ("asked_back", [])
    assert gist(ask("mail")) == [("mail", "p99 latency")]


def test_a_missing_signal_is_asked_for(ask):
    assert ask("numbers for mail")["outcome"] == "asked_back"
    assert gist(ask("memory")) == [("mail", "memory")]


@pytest.mark.parametrize(
    ("question", "role"), [("what does p99 mean?", "knowledge"), ("api 为什么慢", "investigator")]
)
def test_it_explains_nothing(ask, monkeypatch, question, role):
    monkeypatch.setenv("OPSAGENT_HOPS", "1")
    part = ask(question)
    assert (part["outcome"], part["text"]) == ("handed_off", "")
    assert question in part["answer"]["gaps"][0]["text"]
    assert role not in part["answer"]["route"]


def test_a_model_fills_in_only_what_the_rules_could_not(ask, model):
    model.script("query", {"quantities": ["latency"], "services": ["mail"], "percentile": 99})

    assert not ask("cpu of mail")["by_model"]
    part = ask("how sluggish is api?")

    assert part["by_model"]
    assert gist(part) == [("api", "p99 latency")]


def test_a_model_cannot_swap_an_unknown_service(ask, model):
    model.script("query", {"quantities": ["latency"], "services": ["api"]})
    assert ask("p99 of billing")["outcome"] == "asked_back"


def test_a_recording_gives_about_the_number_of_its_source(query, investigate, tmp_path):
    investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS, "--record", tmp_path / "kept")
    for what in ("p99 of order-service", "how many error lines did order-service log"):
        question = f"{what} from 2026-03-10T21:05:00Z to 2026-03-10T21:25:00Z"
        [live] = query(question, "--demo", *DEMO_FLAGS)["figures"]
        [kept] = query(question, "--from", tmp_path / "kept")["figures"]
        assert kept["value"] == pytest.approx(live["value"], rel=0.02)
        assert live["value"] > 1


def test_a_log_line_cannot_drive_the_terminal(ask):
    text = ask("show the last error of api")["text"]
    assert "[red]lock" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("width", [50, 100])
def test_the_view_has_a_chart_or_table_and_the_query(ask, width):
    def view(question):
        measurement = Measurement.model_validate(ask(question)["measurements"][0])
        console = Console(file=io.StringIO(), width=width)
        console.print(measurement_view(measurement, width, UTC))
        console.print(*query_lines(measurement, UTC, False), crop=False)
        return console.file.getvalue().splitlines()

    chart, table = view(f"p99 of api since {ONSET - 1800:.0f}"), view("top services by traffic")

    assert chart[0].startswith("  api  ▁")
    assert chart[0].endswith(("▆", "▇"))
    assert chart[1].split() == ["11:30", "12:30"]
    assert "latency_p99_seconds" in "".join(chart[2:])
    assert [row.split()[:2] for row in table[:2]] == [["1", "api"], ["2", "mail"]]
