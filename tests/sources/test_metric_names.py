import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.sources.metric_names import meaning_of


@pytest.mark.parametrize(
    ("name", "value", "signal", "unit", "converted"),
    [
        ("latency_p99_seconds", 0.2, "latency", "seconds", 0.2),
        ("ResponseTimeMs", 200, "latency", "seconds", 0.2),
        ("http.client.duration.us", 2e5, "client-latency", "seconds", 0.2),
        ("success_ratio", 0.9, "errors", "ratio", 0.1),
        ("availability_percent", 90, "errors", "ratio", 0.1),
        ("success_rate", 90, "errors", "ratio", 0.1),
        ("availability_errors_per_second", 3, "errors", "per_second", 3),
        ("Success rate - 5xx excluded", 0.9, "errors", "ratio", 0.1),
        ("errors_per_minute", 30, "errors", "per_second", 0.5),
        ("requests_per_10m", 1200, "traffic", "per_second", 2),
        ("cpu_millicores", 250, "cpu", "cores", 0.25),
        ("CPUUtilizationPercent", 50, "cpu", "ratio", 0.5),
        ("heap_used_mib", 2, "memory", "bytes", 2 << 20),
        ("db_pool_active", 4, "connection-pool", "count", 4),
        ("disk_used_ratio", 0.5, "disk", "ratio", 0.5),
        ("consumer_lag", 9, "queue-lag", "count", 9),
        ("network_sent_bytes", 9, "throughput", "bytes", 9),
    ],
)
def test_a_name_gives_its_signal_and_unit(name, value, signal, unit, converted):
    meaning = meaning_of(name)

    assert (meaning.signal, meaning.unit) == (signal, unit)
    assert meaning.convert(np.array([float(value)]))[0] == pytest.approx(converted)


@pytest.mark.parametrize(
    "name", ["widgets", "memory_limit_bytes", "memory_free_bytes", "last_success_seconds", ""]
)
def test_capacities_and_unknown_words_are_not_signals(name):
    assert meaning_of(name) is None


@given(st.lists(st.sampled_from(["per", "0", "5m", "s", "errors", "bytes", "é", "p99", "cpu"])))
def test_any_name_gives_a_usable_factor_or_nothing(words):
    meaning = meaning_of("_".join(words))

    assert meaning is None or 0 < meaning.factor < float("inf")
