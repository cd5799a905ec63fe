"""One trace server that holds staging beside production."""

import numpy as np
import pytest

from opsagent.util.units import HOUR, MINUTE
from tests.plugins.traces.readers.examples import START, request
from tests.plugins.traces.readers.fake_tempo import FakeTempo
from tests.support import remote_write, servers
from tests.support.exposition import Exposition
from tests.support.stand_ins import serving


def environment(namespace, every, fails):
    """Return an hour of requests, of which the last ten minutes' may fail."""
    return [
        span._replace(namespace=namespace)
        for second in range(-int(HOUR), 0, every)
        for span in request(
            START + second + len(namespace) / 10, failed=fails and second > -10 * MINUTE
        )
    ]


@pytest.fixture
def ask(investigate, monkeypatch):
    def ask(spans, *flags):
        with serving(FakeTempo({None: sorted(spans, key=lambda s: s.start)}).respond) as url:
            monkeypatch.setenv("OPSAGENT_TEMPO_URL", url)
            when = ("--start", START - 20 * 60, "--end", START)
            return investigate("is it ok?", "--service", "api", *when, *flags)

    return ask


@pytest.mark.parametrize(("namespace", "verdict"), [("prod", "healthy"), ("staging", "incident")])
def test_only_the_namespace_that_was_asked_for_counts(ask, namespace, verdict):
    spans = environment("prod", 3, False) + environment("staging", 3, True)

    assert ask(spans, "--namespace", namespace).report["verdict"] == verdict


def test_the_suspect_is_placed_in_its_namespace(ask):
    run = ask(environment("prod", 3, False) + environment("staging", 3, True))

    [fact] = [fact for fact in run.facts("api", "errors") if fact["abnormal"]]
    assert (fact["labels"], fact["during"]) == ({"namespace": "staging"}, 1)


def test_a_namespace_that_a_busier_one_crowds_out_is_not_healthy(ask):
    run = ask(
        environment("prod", 20, False) + environment("staging", 1, False), "--namespace", "prod"
    )

    assert run.report["verdict"] == "inconclusive"
    assert "of api and web in prod" in run.gaps


def test_the_metrics_say_which_namesake_is_meant(ask, tmp_path):
    out = Exposition(np.arange(START - 2 * HOUR, START + 1, 30.0))
    out.requests(
        "http_server_requests_seconds",
        {"job": "api", "namespace": "prod", "status": "200"},
        20,
        0.1,
    )
    spans = environment("prod", 3, False) + environment("staging", 3, True)

    with servers.receiver(tmp_path, "prometheus") as url:
        remote_write.write(url, out)
        run = ask(spans, "--prometheus", url)

    assert run.report["verdict"] == "healthy", run.report["summary"]
