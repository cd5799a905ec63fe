import json
from zoneinfo import ZoneInfo

import pytest
import requests

from opsagent.util.units import Unit
from tests.support import servers

NOON = 1770724800


def answer(*series, **extra):
    result = [
        {"metric": labels, "values": [[NOON + 60 * n, str(v)] for n, v in enumerate(values)]}
        for labels, values in series
    ]
    data = {"resultType": "matrix", "result": result}
    return json.dumps({"status": "success", "data": data, **extra})


@pytest.mark.parametrize(
    ("title", "legend", "cell", "measure", "unit", "value"),
    [
        ("p99 latency (ms)", "api", "1.2 s", "p99 latency", Unit.SECONDS, 1.2),
        ("Latency", "api p95", "12 ms", "p95 latency", Unit.SECONDS, 0.012),
        ("Error rate", '"{app=""api"", env=""x""}"', "3,4%", "Error rate", Unit.RATIO, 0.034),
        ("Success rate", "api", "99%", "error rate", Unit.RATIO, 0.01),
        ("Memory", "api-7d9f8b6c4-x2x9q", "1.5 GiB", "Memory", Unit.BYTES, 1.5 * 2**30),
        ("Requests", "api", "1.2K req/s", "Requests", Unit.PER_SECOND, 1200),
        ("api", "cpu_cores", "0,5", "CPU", Unit.CORES, 0.5),
    ],
)
def test_grafana_csv(opened, title, legend, cell, measure, unit, value):
    text = f'sep=;\r\n"Time";{legend}\r\n2026-02-10 13:00:00;{cell}\r\n2026-02-10 13:01:00;\r\n'

    result = opened({f"{title}-data-2026-02-10 13_30_00.csv": text}, zone=ZoneInfo("Europe/Berlin"))

    series = result.series["api", measure]
    assert (series.unit, list(series.times)) == (unit, [NOON])
    assert series.values == pytest.approx([value])


def test_another_value_settles_a_thousands_mark(opened):
    rows = f"Value;Time;Metric;Service\n1.234;{NOON};rps;api\n0,5;{NOON + 1};rps;api\n"

    assert list(opened({"m.csv": rows}).series["api", "traffic"].values) == [1234, 0.5]


def test_a_counter_becomes_a_rate_across_a_reset_and_its_status_an_error_rate(opened):
    labels = {"__name__": "http_requests_total", "job": "api"}
    good, bad = (labels | {"code": "200"}, [600, 780, 180]), (labels | {"code": "503"}, [5, 5, 65])

    series = opened({"a.json": answer(good, bad)}).series

    assert list(series["api", "traffic"].values) == [3, 4]
    assert list(series["api", "error rate"].values) == [0, 0.25]


@pytest.mark.parametrize(
    ("metric", "code", "rejected"),
    [
        ("http_requests_total", "0", True),
        ("grpc_requests_total", "0", False),
        ("http_requests_total", "302", False),
    ],
)
def test_a_status_that_is_no_failure_leaves_the_error_rate_at_zero(opened, metric, code, rejected):
    labels = {"__name__": metric, "job": "api"}
    good, other = (labels | {"code": "200"}, [0, 60, 120]), (labels | {"code": code}, [0, 0, 60])

    series = opened({"a.json": answer(good, other)}).series

    assert list(series["api", "error rate"].values) == [0, 0]
    assert (("api", "rejection rate") in series) == rejected


def test_without_a_metric_name_the_values_tell_a_counter_from_a_rate(opened):
    summed, rated = ({"app": "api"}, range(0, 1200, 120)), ({"app": "api"}, [2.0] * 10)
    for saved in (summed, rated):
        [series] = opened({"http_requests_total.json": answer(saved)}).series.values()
        assert set(series.values) == {2}


def test_a_leak_is_no_counter_and_a_warning_makes_the_answer_partial(opened):
    leak = answer(({"app": "api"}, range(10)), warnings=["a store is down"])

    result = opened({"memory_bytes.json": leak})

    assert list(result.series["api", "memory"].values) == list(range(10))
    assert [(note.partial, "store is down" in note.text) for note in result.sources.notes] == [
        (True, True)
    ]


def test_raw_buckets_give_the_quantile_that_real_prometheus_computes(opened, tmp_path):
    name, rows = "rpc_duration_seconds_bucket", []
    for bound, before, after in (
        ("0.1", 90, 10),
        ("1.0", 100, 50),
        ("5.0", 100, 100),
        ("+Inf", 100, 100),
    ):
        total = 0
        for minute in range(20):
            total += before if minute < 10 else after
            rows.append(f'{name}{{app="api",le="{bound}"}} {total} {NOON + 60 * minute}\n')
    with servers.prometheus(tmp_path, ["".join(rows) + "# EOF\n"]) as url:
        span = {"start": NOON, "end": NOON + 19 * 60, "step": 60}
        raw, computed = (
            requests.get(f"{url}/api/v1/query_range", params={"query": query, **span}, timeout=30)
            for query in (name, f"histogram_quantile(0.99, rate({name}[61s]))")
        )

    ours = opened({"raw.json": raw.content}).series["api", "p99 latency"]
    theirs = opened({"p99_latency_seconds.json": computed.content}).series["api", "p99 latency"]

    assert list(ours.times) == list(theirs.times)
    assert ours.values == pytest.approx(theirs.values)
    assert ours.values[-1] == pytest.approx(4.92)
