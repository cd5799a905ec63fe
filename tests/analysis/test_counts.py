"""Failed requests are judged by their counts."""

import numpy as np
import pytest

from opsagent.analysis.counts import EventCounts, find_excesses
from opsagent.domain.signals import Series, Signal
from opsagent.util.units import HOUR, Span, Unit

STEP, WINDOW = 30, Span(HOUR, 2 * HOUR)
TIMES = np.arange(0, 2 * HOUR, STEP, dtype=float)


def episodes(failed, requests):
    requests = np.broadcast_to(requests, TIMES.shape).astype(float)
    shares = failed / np.maximum(requests, 1)
    series = Series(
        "api", Signal.ERRORS, "error rate", Unit.RATIO, TIMES, shares, "", requests=requests / STEP
    )
    return [shift for shift in find_excesses(EventCounts.of(series), WINDOW) if shift.abnormal]


def noise(seed):
    rng = np.random.default_rng(seed)
    requests = rng.poisson(STEP * 10 ** rng.uniform(-1, 2.3), len(TIMES))
    return rng.binomial(requests, rng.uniform(0.0002, 0.002)), requests


def test_chance_alone_never_reaches_the_strength_of_an_incident():
    assert (
        max((shift.strength for seed in range(300) for shift in episodes(*noise(seed))), default=0)
        < 8
    )


@pytest.mark.parametrize("seed", range(20))
def test_one_bad_step_is_found_and_counted(seed):
    failed, requests = noise(seed)
    failed[200] = requests[200] = max(80, requests[200])

    [episode] = [shift for shift in episodes(failed, requests) if shift.strength > 7]

    assert episode.span.start <= TIMES[200] <= episode.span.end
    assert episode.counts.count == pytest.approx(failed[200], abs=12)


def test_the_same_share_of_fewer_requests_weighs_less():
    def strength(requests):
        failed = np.where((TIMES > 1.5 * HOUR) & (TIMES < 1.55 * HOUR), requests / 10, 0)
        return max((shift.strength for shift in episodes(failed, requests)), default=0)

    assert strength(2) == 0 < strength(20) < strength(2000)


def test_a_few_percent_of_one_scrape_are_judged_as_a_share_of_five_minutes():
    failed = np.zeros(len(TIMES))
    failed[200] = 40

    assert not episodes(failed, 2000)


def test_two_bursts_far_apart_are_two_episodes():
    failed = np.zeros(len(TIMES))
    failed[[130, 220]] = 100

    assert [shift.span.start for shift in episodes(failed, 600)] == [TIMES[220], TIMES[130]]
