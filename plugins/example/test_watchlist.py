from importlib.metadata import entry_points
from pathlib import Path

import pytest

import opsagent

INSTALLED = entry_points(group="opsagent.workers", name="watchlist-agent")
PLUGINS = [] if INSTALLED else [Path(__file__).with_name("opsagent_watchlist.py")]


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """An hour of INFO lines, whose last ten minutes are full of fallbacks."""
    monkeypatch.setenv("OPSAGENT_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    lines = [
        f"2026-03-10T12:{minute:02}:{second:02}Z INFO {'served stale' if minute >= 50 else 'ok'}"
        for minute in range(60)
        for second in range(60)
    ]
    Path("prices.log").write_text("\n".join(lines))
    return lambda: opsagent.investigate(
        "is prices ok?", paths="prices.log", tz="UTC", no_model=True, plugins=PLUGINS
    )


def test_a_phrase_that_surges_is_evidence(ask, monkeypatch):
    monkeypatch.setenv("OPSAGENT_WATCHLIST_PHRASES", '["served stale", "never logged"]')

    report = ask()

    [fact] = [fact for fact in report.evidence if fact.agent == "watchlist-agent"]
    assert fact.statement == 'lines with "served stale" rose from 0/min to 60/min at 12:50'
    assert report.verdict == "incident"
    assert fact.id in report.suspects[0].evidence


def test_with_no_phrases_it_stays_out_of_the_plan(ask):
    assert "watchlist-agent" not in [task.agent for task in ask().tasks]
