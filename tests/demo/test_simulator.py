"""The telemetry is as hard as the scenarios claim, whatever the analysis makes of it."""

import numpy as np
import pytest

from opsagent.demo.scenarios import SCENARIOS
from opsagent.demo.shop import metric_columns, open_world, simulated_logs
from opsagent.demo.simulation import SHOP, grow_shop
from opsagent.util.units import DAY, HOUR, MINUTE, Span
from tests.support.simulated import FAULT, NOW, Setting

DURING = Span(FAULT + 5 * MINUTE, FAULT + 15 * MINUTE)


def world(name):
    return Setting(20, 1).world(name)


def levels(name, metric, shift=0):
    times = np.arange(DURING.start, DURING.end, 15) + shift
    columns = metric_columns(world(name), times)
    return {
        column.service: np.median(column.values) for column in columns if column.metric == metric
    }


def lines(name):
    return list(simulated_logs(world(name), DURING).lines(DURING))


@pytest.mark.parametrize("seed", range(20))
def test_a_larger_system_holds_the_shop_and_has_no_circle(seed):
    topology = grow_shop(60, seed)

    assert len(topology.named) == 60
    assert all(
        set(service.calls) <= set(topology.named[service.name].calls) for service in SHOP.services
    )
    assert all("gateway" in topology.upstream([name]) for name in topology.named)
    assert topology == grow_shop(60, seed) != grow_shop(60, seed + 1)


@pytest.mark.parametrize("name", SCENARIOS)
def test_values_are_possible_and_the_same_in_any_window(name):
    times = FAULT + np.arange(-HOUR, HOUR, 15)
    whole = {column[:2]: column for column in metric_columns(world(name), times)}

    for part in metric_columns(world(name), times[200:300]):
        same = whole[part[:2]]
        assert np.array_equal(part.values, same.values[np.isin(same.times, part.times)])
        assert (
            0 <= same.values.min() <= same.values.max() <= (1 if "ratio" in part.metric else 1e10)
        )


def test_the_front_end_looks_worse_than_a_slow_origin():
    latency = levels("slow-dependency", "latency_p99_seconds")
    errors = levels("slow-dependency", "error_ratio")

    assert latency["gateway"] > latency["fraud-service"] > 2 > 0.1 > latency["user-service"]
    assert errors["gateway"] > 10 * errors["fraud-service"]


def test_only_its_callers_lines_name_a_service_with_no_telemetry():
    name = "unmonitored-dependency"
    calls = open_world(world(name), NOW, lambda shop: {}).calls

    assert "fraud-service" not in {*levels(name, "error_ratio"), *(call.callee for call in calls)}
    assert {line.service for line in lines(name) if "fraud" in line.text} == {"payment-service"}


@pytest.mark.parametrize(("name", "from_users"), [("traffic-surge", True), ("retry-storm", False)])
def test_only_a_surge_comes_through_the_front_end(name, from_users):
    now, usual = (levels(name, "requests_per_second", shift) for shift in (0, -DAY))

    assert now["inventory-service"] > 2 * usual["inventory-service"]
    assert (now["gateway"] > 1.2 * usual["gateway"]) == from_users


def test_the_nightly_job_also_ran_the_night_before():
    tonight, last_night, earlier = (
        levels("nightly-job", "cpu_usage_ratio", shift)["inventory-service"]
        for shift in (0, -DAY, -HOUR)
    )

    assert tonight == pytest.approx(last_night, rel=0.1)
    assert tonight > 1.8 * earlier
