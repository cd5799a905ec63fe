"""A busy server answers each search with traces of one moment, so its sample has holes."""

import numpy as np
import pytest

from opsagent.util.units import DAY, HOUR, MINUTE
from tests.plugins.traces.readers.examples import START, as_otlp, as_zipkin, request
from tests.plugins.traces.readers.fake_tempo import FakeTempo
from tests.support.jaeger import jaeger
from tests.support.stand_ins import serving
from tests.support.tempo import tempo

# Each scene is its last time, its length, the seconds between requests, and when they are slow.
SCENES = {
    "an hour": (START, HOUR, 1, None),
    "five slow minutes": (START + 2 * DAY, HOUR, 1, (-32 * MINUTE, -27 * MINUTE)),
    "a day": (START + 4 * DAY, DAY, 20, None),
    "a day that ends slow": (START + 6 * DAY, DAY, 20, (-10 * MINUTE, 0)),
    "a day with a slow spell": (START + 8 * DAY, DAY, 20, (-265 * MINUTE, -255 * MINUTE)),
}


def spans_of(end, length, every, slow):
    since, until = slow or (0, 0)
    return [
        span
        for offset in np.arange(-length, 0, every).tolist()
        for span in request(end + offset, seconds=4 if since <= offset < until else 0.5)
    ]


@pytest.fixture(scope="module", params=["jaeger", "tempo", "fake tempo"])
def server(request, tmp_path_factory):
    scenes = [spans_of(*scene) for scene in SCENES.values()]
    if request.param == "fake tempo":
        with serving(FakeTempo({None: [s for spans in scenes for s in spans]}).respond) as url:
            yield "TEMPO", url
        return
    start, write = (jaeger, as_zipkin) if request.param == "jaeger" else (tempo, as_otlp)
    with start(tmp_path_factory.mktemp("traces")) as real:
        for spans in scenes:
            real.push(write(spans))
        yield request.param.upper(), real.url


@pytest.fixture
def ask(investigate, server, monkeypatch):
    monkeypatch.setenv(f"OPSAGENT_{server[0]}_URL", server[1])

    def ask(scene):
        end, length, *_ = SCENES[scene]
        return investigate("is web ok?", "--start", end - int(length), "--end", end)

    return ask


def test_an_hour_is_sampled_closely_enough_to_be_healthy(ask):
    assert ask("an hour").report["verdict"] == "healthy"


@pytest.mark.parametrize("scene", ["five slow minutes", "a day that ends slow"])
def test_brief_or_present_trouble_is_found(ask, scene):
    run = ask(scene)

    assert (run.report["verdict"], run.cause) == ("incident", ("web", "latency"))


def test_trouble_between_the_samples_is_not_called_healthy(ask):
    assert ask("a day with a slow spell").report["verdict"] != "healthy"


def test_the_report_says_that_a_day_is_too_long_to_sample(ask):
    run = ask("a day")

    assert (run.report["verdict"], run.report["degraded"]) == ("inconclusive", False)
    assert "shorter window" in run.gaps
