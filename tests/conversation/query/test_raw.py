"""Queries that the user types, metrics by name and versions, on real servers."""

from datetime import datetime

import numpy as np
import pytest

from opsagent.conversation.raw_query_parse import raw_query_in
from opsagent.domain.logs import LogLine
from tests.support import remote_write, servers
from tests.support.exposition import Exposition
from tests.support.talking import talk

NOW = datetime.fromisoformat("2026-02-11T01:00:00Z").timestamp()
TIMES = np.arange(NOW - 3 * 3600, NOW + 1, 15.0)
BAD = (TIMES > NOW - 6000) & (TIMES <= NOW - 4800)  # from 23:20 to 23:40
SECRET = "hunter2hunter2"


@pytest.mark.parametrize(
    ("message", "language", "query", "time"),
    [
        ("sum(rate(a_total[5m]))", "PromQL", "sum(rate(a_total[5m]))", ""),
        ("run `up == 0` at 22:10", "PromQL", "up == 0", "at 22:10"),
        ("can you run `max(a_b)` for me?", "PromQL", "max(a_b)", "for me?"),
        ("up == 0", "PromQL", "up == 0", ""),
        ("promql: up", "PromQL", "up", ""),
        ("what is a_b / c_d yesterday?", "PromQL", "a_b / c_d", "yesterday?"),
        ("100 * (1 - avg(a))", "PromQL", "100 * (1 - avg(a))", ""),
        ('a{b="today"} offset 5m', "PromQL", 'a{b="today"} offset 5m', ""),
        (
            "sum(a) by (job) > 5 for the last 2 hours",
            "PromQL",
            "sum(a) by (job) > 5",
            "for the last 2 hours",
        ),
        ("sum(rate(a[5m]", "PromQL", "sum(rate(a[5m]", ""),
        ("执行 sum(a) 昨天", "PromQL", "sum(a)", "昨天"),
        ('{app="a"} |= "why, and?" | json', "LogQL", '{app="a"} |= "why, and?" | json', ""),
        ('sum(rate({app="a"}[1m])) now', "LogQL", 'sum(rate({app="a"}[1m]))', "now"),
        ('{__name__="a.b"}', "PromQL", '{__name__="a.b"}', ""),
    ],
)
def test_a_query_is_told_from_the_words_around_it(message, language, query, time):
    assert raw_query_in(message) == (language, query, time)


@pytest.mark.parametrize(
    "message",
    [
        "why is rate(errors_total[5m]) high?",
        'HighLatency{service="checkout"} is firing',
        "what does histogram_quantile(0.99, x) mean?",
        "max (p99) latency of checkout",
        "promql is hard",
        "error_rate > 5 since the deploy, why?",
        "pool_waiting_threads",
    ],
)
def test_talk_about_a_query_is_not_run(message):
    assert raw_query_in(message) is None


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    out, shop = Exposition(TIMES), {"job": "checkout"}
    for code, rate in (("200", np.where(BAD, 5, 10)), ("500", np.where(BAD, 5, 0))):
        out.counter("http_requests_total", shop | {"code": code}, rate)
    out.counter("orders_placed_total", shop, 2)
    out.gauge("basket_items", shop | {"owner": "ann@example.com"}, np.where(BAD, 90, 7))
    out.gauge("checkout_build_info", shop | {"version": "4.2.0"}, 1)
    out.gauge("python_info", shop | {"version": "3.12.1"}, 1)
    volume = {"job": "node", "instance": "db-1:9100", "mountpoint": "/", "fstype": "ext4"}
    out.gauge("node_filesystem_size_bytes", volume, 100e9)
    out.gauge("node_filesystem_avail_bytes", volume, np.where(BAD, 2e9, 40e9))
    for shard in range(30):
        out.gauge("shard_rows", shop | {"shard": str(shard)}, shard)
    with servers.receiver(tmp_path_factory.mktemp("raw"), "prometheus") as url:
        remote_write.write(url, out)
        yield url


@pytest.fixture
def chat(prometheus):
    return talk(demo=False, prometheus=prometheus, now=str(int(NOW)), tz="UTC")


def values(answer):
    return [figure.value for item in answer.parts[0].measurements for figure in item.figures]


def test_follow_ups_are_about_the_incident(chat):
    assert chat.ask("why did checkout fail in the last 2 hours?").parts[0].report.suspects
    assert values(chat.ask("how many orders failed?")) == [pytest.approx(6000, rel=0.01)]
    assert values(chat.ask("how many orders were placed?")) == [pytest.approx(2400, rel=0.1)]
    assert "98%" in chat.ask("how full is the disk?").answer
    assert "checkout: 4.2.0, by its metrics." in chat.ask("what version is running?").answer
    raw = chat.ask('sum(rate(http_requests_total{code="500"}[1m]))').answer
    assert "to 5 in the window" in raw
    assert "that of the incident" in raw


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("what was basket_items at 23:22?", 90),
        ("basket_items at 23:42", 7),
        ("max(basket_items) at 23:22", 90),
        ("scalar(max(basket_items)) * 2", 14),
        ("max(basket_items offset 90m)", 90),
        ("max_over_time(max(basket_items)[3h:1m])", 90),
    ],
)
def test_a_gauge_is_read_at_the_time_asked(chat, question, expected):
    assert values(chat.ask(question)) == [expected]


def test_a_follow_up_runs_the_query_for_another_time(chat):
    assert values(chat.ask("max(basket_items)")) == [7]
    assert values(chat.ask("and at 23:30?")) == [90]


def test_results_are_masked_and_bounded(chat):
    answer = chat.ask('basket_items{job="checkout"}')
    assert "owner=" in answer.answer
    assert "ann@" not in answer.model_dump_json()
    assert values(many := chat.ask("shard_rows > -1 ")) == list(range(29, 9, -1))
    assert "There are more series" in many.answer


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("sum(rate(a[5m]", "not valid PromQL"),
        ("a[5m]", "gives a range"),
        ('count({__name__=~".+"})', "no metric name"),
        ("rate(a[90d])", "too costly"),
        ("max_over_time(rate(a[1m])[1d:1s])", "too costly"),
        ('label_replace(a, "b", "$1", "owner", "(.*)@.*")', "past masking"),
        ('basket_items{owner="ann@example.com"}', "was masked"),
        ("shard_rows / on(job) shard_rows", "The server refused"),
        ("sum(no_such_metric)", "no value in that window"),
        ('{app="a"}', "needs a Loki server"),
        ("what is basket_itms?", "The nearest metrics: basket_items"),
    ],
)
def test_a_query_that_gives_no_number_says_why(chat, query, message):
    answer = chat.ask(query)
    assert message in answer.answer
    assert not values(answer)


@pytest.fixture(scope="module")
def loki(tmp_path_factory):
    line = "level=error status=503 password=" + SECRET + " \x1b[2J n={}"
    with servers.loki(tmp_path_factory.mktemp("raw-loki")) as url:
        servers.push(url, [LogLine(NOW - 0.5 - 10 * n, "api", line.format(n)) for n in range(720)])
        yield url


@pytest.fixture
def logs(loki):
    return lambda text: talk(demo=False, loki=loki, now=str(int(NOW) - 7), tz="UTC").ask(text)


def test_logql_gives_the_last_lines_masked(logs):
    answer = logs('{app="api"} |= "error" | logfmt')
    lines = answer.parts[0].measurements[0].lines
    assert [line.text.split("n=")[1] for line in lines] == [str(n) for n in range(20, 0, -1)]
    assert SECRET not in answer.model_dump_json()
    assert "\x1b" not in answer.answer


def test_logql_gives_numbers(logs):
    answer = logs('sum by (status) (count_over_time({app="api"} | logfmt [10m]))')
    assert (values(answer), "{status=503}: 60" in answer.answer) == ([60], True)


@pytest.mark.parametrize(
    "stage", ['pattern "<_> <_> <_>=<p> <_>"', 'regexp "d=(?P<p>\\\\w+)"', 'logfmt p="password"']
)
def test_a_label_cut_out_of_a_line_is_masked(logs, stage):
    answer = logs(f'sum by (p) (count_over_time({{app="api"}} | {stage} [1m]))')
    assert values(answer) == [6]
    assert SECRET not in answer.model_dump_json()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ('{app="api"} |= ', "The server refused that LogQL"),
        ('{app="api"} | logfmt | line_format "{{.password}}"', "past masking"),
        ('rate({app="api"}[30d])', "too costly"),
        ('{app="apo"}', "no line in that window"),
        ("sum(up)", "needs a Prometheus server"),
    ],
)
def test_logql_that_gives_nothing_says_why(logs, query, message):
    assert message in logs(query).answer


def test_logql_keeps_to_the_scan_budget(logs, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_SCAN_BUDGET", "20000")
    assert "too much for the budget" in logs('{app="api"}').answer
