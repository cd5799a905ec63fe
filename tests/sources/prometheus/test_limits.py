import pytest

from tests.support.scenes import Scenes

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


def test_a_limit_that_no_split_fits_is_a_partial_answer(investigate, home):
    with SCENES.served(home, "prometheus", "--query.max-samples=900") as url:
        flags = ("--prometheus", url, "--at", SCENES.onset("many_series"), "--service", "api-1")
        run = investigate("is it ok?", *flags)

    assert (run.report["verdict"], run.report["degraded"]) == ("inconclusive", True)
    assert "too many samples" in run.gaps
