"""The value of a metric's label that holds the harm is named, on real servers and in files."""

import json

import numpy as np
import pytest

from tests.support.exposition import Exposition
from tests.support.scenes import PROGRAMS, Scenes
from tests.support.telemetry import ONSET

SCENES = Scenes()
API = {"job": "api", "instance": "api:80"}
REGIONS = ("eu", "us", "asia", "latam")
HISTOGRAM = "http_server_request_duration_seconds"


def requests(out, labels, per_second, failing=0.0, p99=0.1):
    for code, share in (("200", 1 - failing), ("500", failing)):
        with_code = API | labels | {"http_response_status_code": code}
        out.requests(HISTOGRAM, with_code, per_second * share, p99)


@SCENES.add()
def one_region_fails(out, step):
    for region in REGIONS:
        for plan in ("free", "paid"):
            failing = step(0.001, 0.6 if region == "eu" else 0.001)
            requests(out, {"region": region, "plan": plan}, 5, failing)


@SCENES.add()
def all_regions_fail(out, step):
    for region, per_second in zip(REGIONS, (80, 5, 5, 5), strict=True):
        requests(out, {"region": region}, per_second, step(0.001, 0.2))


@SCENES.add()
def one_region_is_slow(out, step):
    for region in REGIONS:
        requests(out, {"region": region}, 10, p99=step(0.1, 2 if region == "asia" else 0.1))


@SCENES.add()
def the_slow_route_slows_like_the_rest(out, step):
    for plan, usual in (("export", 1.0), ("read", 0.03), ("write", 0.03)):
        requests(out, {"plan": plan}, 10, p99=step(usual, 5 * usual))


@SCENES.add()
def a_canary_fails(out, step):
    requests(out, {"version": "1.9"}, step(40, 36), 0.001)
    requests(out, {"version": "2.0"}, step(0, 4), 0.5)


@SCENES.add()
def one_of_many_users_fails(out, step):
    for user in range(120):
        labels = API | {"user": str(user)}
        out.counter("http_requests_total", labels | {"code": "200"}, 1)
        out.counter("http_requests_total", labels | {"code": "500"}, step(0, 9 * (user == 7)))


@SCENES.add()
def orders_stop_in_one_region(out, step):
    requests(out, {}, 40, 0.001)
    for region in REGIONS:
        out.counter("orders_total", API | {"region": region}, step(5, 5 * (region != "us")))


@SCENES.add()
def orders_are_declined_instead(out, step):
    requests(out, {}, 40, 0.001)
    for outcome, rate in (("paid", step(9, 4)), ("declined", step(1, 6))):
        out.counter("orders_total", API | {"result": outcome}, rate)


EXPECTED = {
    one_region_fails: ("why is api failing?", "Only region eu is affected: error rate went from"),
    one_region_is_slow: ("why is api slow?", "Only region asia is affected: "),
    a_canary_fails: ("why is api failing?", "version 2.0"),
    orders_stop_in_one_region: ("why did orders drop?", "Only region us is affected: rate of"),
    orders_are_declined_instead: ("why did orders drop?", "orders_total with result=paid fell"),
    all_regions_fail: ("why is api failing?", None),
    the_slow_route_slows_like_the_rest: ("why is api slow?", None),
    one_of_many_users_fails: ("why is api failing?", None),
}


@pytest.fixture(scope="module", params=PROGRAMS)
def server(request, tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("server"), request.param) as url:
        yield url


def check(report, expected):
    assert (report["verdict"], report["degraded"]) == ("incident", False)
    assert expected in report["summary"] if expected else "affected" not in report["summary"]
    assert not [gap for gap in report["gaps"] if "Could not" in gap["text"]]


@pytest.mark.parametrize("scene", EXPECTED, ids=lambda scene: scene.__name__)
def test_the_server_splits_the_harm_by_each_label(investigate, server, scene):
    question, expected = EXPECTED[scene]

    run = investigate(question, "--prometheus", server, "--at", SCENES.onset(scene.__name__))

    check(run.report, expected)


@pytest.mark.parametrize("scene", [s for s in EXPECTED if s is not one_of_many_users_fails])
def test_an_export_is_split_in_the_same_way(investigate, tmp_path, scene):
    question, expected = EXPECTED[scene]
    out = Exposition(times := np.arange(ONSET - 5400, ONSET + 1800, 30.0))
    scene(out, lambda usual, faulty: np.where(times >= ONSET, faulty, usual))
    result = [
        {"metric": {"__name__": name, **labels}, "values": np.c_[at, values].tolist()}
        for name, labels, at, values in out.series
    ]
    export = {"status": "success", "data": {"resultType": "matrix", "result": result}}
    (tmp_path / "export.json").write_text(json.dumps(export))

    run = investigate(question, "--from", tmp_path / "export.json", "--at", int(ONSET))

    check(run.report, expected)


def test_the_query_of_a_breakdown_can_be_run_and_is_replayed(investigate, server, tmp_path):
    import requests as http

    onset, question = SCENES.onset("one_region_fails"), "why is api failing?"
    run = investigate(question, "--prometheus", server, "--at", onset, "--record", tmp_path / "r")

    [fact] = run.facts("api", "other")
    params = {"query": fact["query"], "time": onset + 600}
    [row] = http.get(f"{server}/api/v1/query", params, timeout=30).json()["data"]["result"]
    assert float(row["value"][1]) == pytest.approx(0.6, abs=0.01)
    assert (
        investigate(question, "--from", tmp_path / "r").report["summary"] == run.report["summary"]
    )


def test_a_canarys_failures_are_not_given_as_the_whole_services(investigate, tmp_path):
    rows = ["time,service,metric,version,value"]
    for time in range(-7200, 1800, 30):
        for version, traffic in (("4.1", 90), ("4.2", 10)):
            ratio = 0.4 if version == "4.2" and time >= 0 else 0.002
            figures = {"requests_per_second": traffic, "error_ratio": ratio}
            rows += [f"{1770724800 + time},pay,{m},v{version},{x}" for m, x in figures.items()]
    (tmp_path / "metrics.csv").write_text("\n".join(rows))

    run = investigate("why is pay failing?", "--from", tmp_path / "metrics.csv", "--at", 1770724800)

    assert "requests of version v4.2 failed (40%" in run.report["summary"]
    assert "requests of version v4.2 failed" in run.report["impact"][0]["text"]
