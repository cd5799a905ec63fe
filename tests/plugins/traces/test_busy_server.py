"""A busy server answers each search with traces of one moment, so its sample has holes."""

import pytest

from opsagent.util.units import DAY, HOUR, MINUTE
from tests.plugins.traces.readers.examples import START, as_otlp, as_zipkin, request
from tests.plugins.traces.readers.fake_tempo import FakeTempo
from tests.support.jaeger import jaeger
from tests.support.stand_ins import serving
from tests.support.tempo import tempo

# Each scene has its length, the seconds between requests, and when they are slow.
SCENES = {
    "an hour": (HOUR, 1, None),
    "five slow minutes": (HOUR, 1, (-32 * MINUTE, -27 * MINUTE)),
    "a day with stray errors": (DAY, 20, None),
    "a day that ends slow": (DAY, 20, (-10 * MINUTE, 0)),
    "a day with a slow spell": (DAY, 20, (-265 * MINUTE, -255 * MINUTE)),
}
ENDS = {name: START + 2 * DAY * number for number, name in enumerate([*SCENES, "fleet"])}


def spans_of(scene):
    length, every, slow = SCENES[scene]
    since, until = slow or (0, 0)
    return [
        span
        for n, offset in enumerate(range(-int(length), 0, every))
        for span in request(
            ENDS[scene] + offset,
            seconds=4 if since <= offset < until else 0.5,
            failed="stray errors" in scene and n % 37 == 0,
        )
    ]


def fleet():
    """Sixteen applications, of which one fails a third of its requests for five minutes."""
    return [
        span
        for app in range(16)
        for n, offset in enumerate(range(app - 30 * 60, 0, 6))
        for span in request(
            ENDS["fleet"] + offset,
            f"front{app}",
            f"back{app}",
            failed=app == 12 and offset > -5 * MINUTE and n % 3 == 0,
        )
    ]


@pytest.fixture(scope="module", params=["jaeger", "tempo", "fake tempo"])
def server(request, tmp_path_factory):
    scenes = [*map(spans_of, SCENES), fleet()]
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

    def ask(scene, *flags):
        length = SCENES[scene][0] if scene in SCENES else 10 * MINUTE
        times = ("--start", int(ENDS[scene] - length), "--end", int(ENDS[scene]))
        return investigate("is anything wrong?", *times, *flags)

    return ask


def test_an_hour_is_sampled_closely_enough_to_be_healthy(ask):
    assert ask("an hour").report["verdict"] == "healthy"


@pytest.mark.parametrize(
    "scene", ["five slow minutes", "a day that ends slow", "a day with a slow spell"]
)
def test_brief_trouble_is_found(ask, scene):
    run = ask(scene)

    assert (run.report["verdict"], run.cause) == ("incident", ("web", "latency"))


def test_the_report_says_when_trouble_could_hide_among_stray_errors(ask):
    run = ask("a day with stray errors")

    assert (run.report["verdict"], run.report["degraded"]) == ("inconclusive", False)
    assert "shorter window" in run.gaps


@pytest.mark.parametrize("flags", [(), ("--service", "back12")])
def test_failures_are_found_in_one_application_of_many(ask, flags):
    run = ask("fleet", *flags)

    assert (run.report["verdict"], run.cause) == ("incident", ("back12", "errors"))


def test_a_gate_on_another_of_the_applications_passes(ask):
    assert ask("fleet", "--service", "back3").report["verdict"] == "healthy"
