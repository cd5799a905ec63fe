import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import promql_parser
import pytest
import requests

from opsagent.errors import OutOfTimeError, QueryRefusedError
from opsagent.http.errors import HttpReply
from opsagent.sources.prometheus.limits import in_groups, narrower_may_fit, shorter_may_fit
from tests.support.scenes import Scenes
from tests.support.stand_ins import serving

SCENES = Scenes()


@SCENES.add()
def many_series(out, step):
    for number in range(10):
        labels = {"application": f"api-{number}", "status": "200"}
        out.requests("http_server_requests_seconds", labels, 40, 0.1 if number else step(0.1, 2))


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        ("prometheus", "--query.max-samples=20000"),
        ("victoria-metrics", "-search.maxPointsPerTimeseries=100"),
        ("cortex", "-frontend.max-query-response-size=20000"),
    ],
)
def test_a_query_over_a_limit_is_split_and_loses_nothing(investigate, home, program, limit):
    with SCENES.served(home, program, limit) as url:
        flags = ("--prometheus", url, "--at", SCENES.onset("many_series"), "--audit", "audit.jsonl")
        run = investigate("what broke?", *flags)

    assert "answered 422" in (home / "audit.jsonl").read_text()
    assert (run.cause, run.report["degraded"]) == (("api-0", "latency"), False)
    [latency] = run.facts("api-0", "latency")
    assert latency["measure"] == "p99 latency"
    assert None not in latency["curve"]["values"]


def test_a_limit_that_no_split_fits_is_reported_as_a_refusal(investigate, home):
    with SCENES.served(home, "prometheus", "--query.max-samples=5") as url:
        flags = ("--prometheus", url, "--at", SCENES.onset("many_series"), "--service", "api-1")
        run = investigate("is it ok?", *flags)

    assert (run.report["verdict"], run.report["degraded"]) == ("inconclusive", True)
    assert "too many samples" in run.gaps
    assert not re.search("no (data|metrics)", run.gaps)
    assert "metric-agent could not look" in run.report["summary"]


FLEET = Scenes()


def _pods(out, service, count, failures=0):
    for pod in range(count):
        labels = {"job": service, "pod": f"{service}-{pod}"}
        out.counter("http_requests_total", labels | {"code": "200"}, 10)
        out.counter("http_requests_total", labels | {"code": "500"}, failures)


@FLEET.add(scrape=60)
def one_fails(out, step):
    for number in range(12):
        _pods(out, f"svc{number}", 3, step(0, 5) if number == 7 else 0)


@FLEET.add(scrape=60)
def all_well(out, step):
    for number in range(12):
        _pods(out, f"svc{number}", 3)


@FLEET.add(scrape=60)
def a_giant_fails(out, step):
    _pods(out, "giant", 60, step(0, 5))
    for number in range(3):
        _pods(out, f"svc{number}", 3)


@FLEET.add(scrape=60)
def many_targets(out, step):
    for number in range(48):
        labels = {"job": f"svc{number // 4}", "instance": f"host{number}:80"}
        labels["team"] = "b" if number >= 44 else "a"
        out.counter("http_requests_total", labels | {"code": "200"}, 10)
        out.gauge("up", labels, step(1, 0) if number >= 44 else 1)
        out.gauge("acme_widgets", labels, 3)


@FLEET.add(scrape=60)
def own_metrics(out, step):
    for service in ("shop", "mail"):
        labels, broken = {"job": service, "team": "a"}, service == "shop"
        out.counter("acme_responses_total", labels | {"outcome": "ok"}, 10)
        out.counter("acme_responses_total", labels | {"outcome": "error"}, step(0, 5 * broken))
        out.gauge("acme_widgets", labels, step(3, 3 if broken else 90))
        out.gauge("process_resident_memory_bytes", {"job": service}, 1e8)
        out.gauge("process_start_time_seconds", labels, 1e9)
        out.gauge("redis_exporter_build_info", {"job": "cache", "version": service}, 1)
    for version, value in (("1.0", step(1, float("nan"))), ("2.0", step(float("nan"), 1))):
        out.gauge("shop_build_info", {"job": "shop", "team": "a", "version": version}, value)
    out.gauge("target_info", {"job": "mail", "team": "a", "service_version": "7"}, 1)


@pytest.fixture(
    scope="module",
    params=[
        ("prometheus", "--query.max-samples=150"),
        ("victoria-metrics", "-search.maxUniqueTimeseries=30"),
        ("cortex", "-querier.max-fetched-chunks-per-query=40"),
        ("cortex", "-querier.max-fetched-data-bytes-per-query=9000"),
    ],
    ids=["samples", "series", "chunks", "bytes"],
)
def strict(request, tmp_path_factory):
    with FLEET.served(tmp_path_factory.mktemp("strict"), *request.param) as url:
        yield url


@pytest.fixture(scope="module")
def lenient(tmp_path_factory):
    with FLEET.served(tmp_path_factory.mktemp("lenient"), "prometheus") as url:
        yield url


def _at(url, scene):
    return "--prometheus", url, "--at", FLEET.onset(scene)


@pytest.mark.parametrize("named", [(), ("--service", "svc7")])
def test_a_fleet_over_the_limit_is_read_in_groups(investigate, strict, named):
    run = investigate("what broke?", *_at(strict, "one_fails"), *named)

    assert (run.report["verdict"], run.cause[0]) == ("incident", "svc7")
    assert not run.report["degraded"], run.gaps


def test_a_fleet_that_was_read_whole_in_groups_can_be_healthy(investigate, strict):
    run = investigate("is it ok?", *_at(strict, "all_well"))

    assert run.report["verdict"] == "healthy", run.gaps
    assert len(run.report["coverage"]) == 12


@pytest.mark.parametrize("named", [(), ("--service", "giant")])
def test_a_service_over_the_limit_is_named_and_never_healthy(investigate, strict, named):
    run = investigate("is it ok?", *_at(strict, "a_giant_fails"), *named)

    assert run.report["verdict"] != "healthy"
    assert run.report["degraded"]
    assert re.search("Could not .* giant", run.gaps)


@pytest.mark.parametrize(("named", "verdict"), [("svc3", "healthy"), ("svc11", "incident")])
def test_scrapes_and_unknown_metrics_are_read_in_groups_too(investigate, strict, named, verdict):
    run = investigate("is it ok?", *_at(strict, "many_targets"), "--service", named)

    assert (run.report["verdict"], run.report["degraded"]) == (verdict, False), run.gaps


def test_the_failed_scrapes_of_other_teams_are_not_fetched(investigate, lenient, home):
    flags = (*_at(lenient, "many_targets"), "--audit", "audit.jsonl")

    others = investigate("is it ok?", *flags, "--label", "team=a")
    assert (others.report["verdict"], "up{}" in (home / "audit.jsonl").read_text()) == (
        "healthy",
        False,
    )
    assert investigate("is it ok?", *flags, "--label", "team=b").cause[0] == "svc11"


@contextmanager
def refusing(upstream, refusal):
    """Relays to a real server, unless `refusal(path, texts)` gives a status and a body."""

    def relay(request):
        url = urlsplit(request.path)
        params = parse_qs(url.query)
        if answer := refusal(url.path, [*params.get("query", ()), *params.get("match[]", ())]):
            return request.answer(*answer)
        answer = requests.get(upstream + request.path, timeout=60)
        return request.answer(answer.status_code, answer.text)

    with serving(relay) as url:
        yield url


def _error(status, text):
    return status, {"status": "error", "errorType": "execution", "error": text}


MIMIR_SERIES = (
    "the query exceeded the maximum number of series (limit: 9 series) "
    "(err-mimir-max-series-per-query). Consider reducing the time range and/or number of series"
)
THANOS_SERIES = "rpc error: code = Aborted desc = failed to send series: limit 9 violated (got 10)"
EMPTY = {"status": "success", "data": {"resultType": "matrix", "result": []}}


@pytest.mark.parametrize(
    "answer",
    [
        _error(422, MIMIR_SERIES),
        _error(500, THANOS_SERIES),
        (200, EMPTY | {"warnings": [THANOS_SERIES]}),
    ],
    ids=["mimir", "thanos", "thanos with partial responses"],
)
def test_the_named_service_is_read_first_and_then_its_neighbours(
    investigate, lenient, home, answer
):
    (home / "config.toml").write_text('[calls]\nsvc7 = ["svc9"]\n')
    asked = []

    def one_service_only(path, texts):
        if not (path.endswith("query_range") and "rate(" in texts[0]):
            return None
        asked.extend(services := set(re.findall(r"svc\d+", texts[0])))
        return answer if len(services) != 1 else None

    with refusing(lenient, one_service_only) as url:
        run = investigate("what broke?", *_at(url, "one_fails"), "--service", "svc7")

    assert (run.cause[0], run.report["degraded"]) == ("svc7", False)
    assert list(dict.fromkeys(asked))[:2] == ["svc7", "svc9"]


@pytest.mark.parametrize(
    ("named", "verdict"),
    [
        ((), "inconclusive"),
        (("--service", "svc3"), "inconclusive"),
        (("--service", "svc4"), "healthy"),
    ],
)
def test_a_refused_service_withholds_healthy_where_it_counts(investigate, lenient, named, verdict):
    def never_svc3(path, texts):
        if path.endswith("query_range") and "rate(" in texts[0]:
            selects = "svc3" in texts[0] or "svc" not in texts[0]
            return _error(422, MIMIR_SERIES) if selects else None
        return None

    with refusing(lenient, never_svc3) as url:
        run = investigate("is it ok?", *_at(url, "all_well"), *named)

    assert run.report["verdict"] == verdict, run.gaps
    assert "Could not measure error rate of svc3: " in run.gaps


@pytest.mark.parametrize(
    ("text", "shorter", "narrower"),
    [
        ("query processing would load too many samples into memory in query execution", True, True),
        ("exceeded maximum resolution of 11,000 points per timeseries", True, False),
        (MIMIR_SERIES, False, True),
        (
            "the query exceeded the maximum number of chunks (limit: 1 chunks) "
            "(err-mimir-max-chunks-per-query)",
            True,
            True,
        ),
        (
            "the query exceeded the aggregated chunks size limit (limit: 1 bytes) "
            "(err-mimir-max-chunks-bytes-per-query)",
            True,
            True,
        ),
        (
            "the query exceeded the maximum allowed estimated amount of memory consumed by a "
            "single query (limit: 1 bytes) "
            "(err-mimir-max-estimated-memory-consumption-per-query)",
            True,
            True,
        ),
        (
            "the total query time range exceeds the limit (query length: 2h, limit: 1h) "
            "(err-mimir-max-total-query-length)",
            True,
            False,
        ),
        (THANOS_SERIES, False, True),
        ("failed to send samples: limit 120 violated (got 240)", True, True),
        ("exceeded chunks limit: limit 1 violated (got 2)", True, True),
        ("the query response size exceeds limit (limit: 3000 bytes)", True, True),
        ("response larger than the max message size (9 vs 4)", True, True),
        ("1:5: parse error: unexpected identifier", False, False),
    ],
)
def test_what_may_help_is_read_from_the_refusal(text, shorter, narrower):
    error = QueryRefusedError("refused", server_message=text)

    assert (shorter_may_fit(error), narrower_may_fit(error)) == (shorter, narrower)
    assert HttpReply(500 if narrower else 400, json.dumps({"error": text}).encode()).refuses_query


def test_a_limit_that_nothing_fits_is_not_tried_for_every_service():
    asked = []

    def refuse(group):
        asked.append(group)
        raise QueryRefusedError("refused", server_message=MIMIR_SERIES)

    assert in_groups(range(600), refuse, 300).unread == list(range(600))
    assert len(asked) < 15


def test_groups_grow_again_after_a_large_item_and_outlive_the_deadline():
    asked = []

    def ask(group):
        asked.append(group)
        if 0 in group:
            raise QueryRefusedError("refused", server_message=MIMIR_SERIES)
        if 599 in group:
            raise OutOfTimeError("late")
        return group

    answers = in_groups(range(600), ask, 300)

    assert answers.unread == [0, *asked[-1]]
    assert sorted([*answers.results, *answers.unread]) == list(range(600))
    assert len(asked) < 50


def _is_nameless(text):
    nodes = []
    promql_parser.walk(promql_parser.parse(text), pre_visit=nodes.append)
    nodes += [n.vector_selector for n in nodes if isinstance(n, promql_parser.MatrixSelector)]
    return any(isinstance(n, promql_parser.VectorSelector) and not n.name for n in nodes)


@pytest.fixture(params=[400, 403, 501, "ignores the selector"])
def exact_names_only(request, lenient):
    def refusal(path, texts):
        if request.param == "ignores the selector" and path.endswith("/__name__/values"):
            return 200, requests.get(lenient + path, timeout=60).json()
        text = "=~ is an unsupported matchtype for the __name__ label"
        return _error(request.param, text) if any(map(_is_nameless, texts)) else None

    with refusing(lenient, refusal) as url:
        yield url


@pytest.mark.parametrize("flags", [(), ("--label", "team=a"), ("--service", "mail")])
def test_a_server_that_takes_only_exact_names_gives_the_same_report(
    investigate, lenient, exact_names_only, home, flags
):
    usual, run = (
        investigate("what broke?", *_at(url, "own_metrics"), "--audit", "audit.jsonl", *flags)
        for url in (lenient, exact_names_only)
    )

    statements = [[fact["statement"] for fact in r.report["evidence"]] for r in (usual, run)]
    assert statements[0] == statements[1]
    assert (run.report["degraded"], run.gaps) == (False, usual.gaps)
    assert run.facts("shop", "errors")
    assert run.facts("shop", "memory")
    assert "__name__=~" not in (home / "audit.jsonl").read_text()
    assert ("acme_widgets" if "mail" in flags else "2.0") in json.dumps(run.report["evidence"])


def test_versions_are_read_by_exact_names(ask_it, exact_names_only):
    now = FLEET.onset("own_metrics") + 900
    run = ask_it(
        "which version of shop is running?", "--prometheus", exact_names_only, "--now", now
    )

    assert run.code == 0
    assert "2.0" in run.out


def test_one_family_that_times_out_does_not_cost_the_others(investigate, lenient):
    def slow_processes(path, texts):
        is_slow = path.endswith("query_range") and "process_resident" in texts[0]
        return _error(503, "query timed out in expression evaluation") if is_slow else None

    with refusing(lenient, slow_processes) as url:
        run = investigate("what broke?", *_at(url, "own_metrics"))

    assert (run.cause[0], run.report["degraded"]) == ("shop", True)
    assert "Could not read the metrics of process" in run.gaps


@pytest.mark.parametrize(
    ("scene", "verdict"), [("one_fails", "incident"), ("all_well", "inconclusive")]
)
@pytest.mark.parametrize("is_listed", [True, False])
def test_too_many_names_leave_the_catalogue_readable(
    investigate, lenient, scene, verdict, is_listed
):
    names = ["http_requests_total", *(f"http_user_{n}_total" for n in range(60_000))]

    def many_names(path, texts):
        if not path.endswith("/__name__/values") or texts:
            return None
        return (
            (200, {"status": "success", "data": names}) if is_listed else _error(422, MIMIR_SERIES)
        )

    with refusing(lenient, many_names) as url:
        run = investigate("what broke?", *_at(url, scene))

    assert (run.report["verdict"], run.report["degraded"]) == (verdict, True)
    assert ("has 60,001 metric names" if is_listed else "Only the catalogue's") in run.gaps
