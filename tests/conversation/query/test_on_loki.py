from datetime import datetime

import pytest
import requests

from opsagent.domain.logs import LogLine
from tests.support import servers

NOW = datetime.fromisoformat("2024-08-14T12:00:37Z").timestamp()
ODD = "a\\d+ `x` |= {{.y}} [b"


def steady(service, text, every, last=NOW):
    times = (last - 0.5 - n * every for n in range(7200 // every))
    return [LogLine(time, service, f"{text} n={n}") for n, time in enumerate(times)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.loki(tmp_path_factory.mktemp("loki"), tenants=True) as url:
        lines = steady("api", "INFO ok", 5) + steady("api", "ERROR timeout", 10)
        lines += steady("mail", f"INFO sent {ODD}", 60) + steady("db", "ERROR lock", 600)
        lines += [LogLine(NOW - 900 + n / 200, "jobs", f"ERROR storm n={n}") for n in range(7000)]
        servers.push(url, lines, tenant="a")
        servers.push(url, steady("web", "ERROR down", 30), tenant="b")
        yield url


@pytest.fixture
def ask(query, server, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_TENANT", "a")
    return lambda text, *flags: query(text, "--loki", server, "--now", int(NOW), *flags)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("how many error lines did api log in the last hour?", 360),
        ("api 过去一小时有多少条错误日志", 360),
        ("how many errors does api have now", 30),
        ("how many lines did api log in the last 47 minutes", 47 * 18),
        ('how many logs contain "timeout"', 360),
        (f'how many logs contain "{ODD}"', 60),
        ("how many error lines did mail log", 0),
        ("how many error logs in the last hour", 360 + 6 + 7000),
    ],
)
def test_a_count_is_its_querys_and_the_true_one(ask, server, question, expected):
    [figure] = ask(question)["figures"]

    params, tenant = {"query": figure["query"], "time": figure["at"]}, {"X-Scope-OrgID": "a"}
    answer = requests.get(f"{server}/loki/api/v1/query", params, headers=tenant, timeout=60)
    direct = [float(row["value"][1]) for row in answer.json()["data"]["result"]] or [0]
    assert direct == [figure["value"]] == [expected]


@pytest.mark.parametrize(
    ("service", "numbers"), [("api", "2 1 0"), ("db", "2 1 0"), ("jobs", "6997 6998 6999")]
)
def test_the_last_lines_are_the_last(ask, service, numbers):
    [measurement] = ask(f"show the last 3 errors of {service}")["measurements"]
    assert [line["text"].split("n=")[1] for line in measurement["lines"]] == numbers.split()


def test_a_ranking_spans_tenants(ask, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_TENANT", "a|b")
    figures = ask("top 3 services by error lines")["figures"]
    counts = [(figure["service"], figure["value"]) for figure in figures]
    assert counts == [("jobs", 7000), ("api", 360), ("web", 120)]


def test_logs_over_the_scan_budget_are_not_counted(ask, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_SCAN_BUDGET", "20000")
    part = ask("how many error lines did api log")
    assert (part["outcome"], part["figures"]) == ("failed", [])
    assert "OPSAGENT_LOKI_SCAN_BUDGET" in part["text"]


def test_a_window_with_no_lines_is_not_zero(ask):
    part = ask("how many error lines did jobs log in the last 2 minutes")
    assert (part["outcome"], part["figures"]) == ("not_covered", [])
