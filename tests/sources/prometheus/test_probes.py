import json
import subprocess

from opsagent.sources.prometheus.probes import conventions, generic_probes
from tests.support import servers

NAMES = {
    *("a_duration_seconds_bucket", "a_duration_seconds_sum", "a_duration_seconds_count"),
    *("b_latency_seconds_sum", "b_latency_seconds_count", "b_latency_seconds_max"),
    *("requests_total", "cpu_seconds_total", "success_ratio", "wait_duration_seconds_total"),
    *("go_memstats_heap_bytes", "node_cpu_seconds_total", "up", "odd name_latency_seconds"),
}


def test_each_unknown_metric_is_queried_as_its_type_demands():
    probes, unread = generic_probes(NAMES)

    assert {probe.meaning.measure: probe.meaning.unit for probe in probes} == {
        "p99 of a_duration_seconds": "seconds",
        "rate of a_duration_seconds": "per_second",
        "mean of b_latency_seconds": "seconds",
        "rate of b_latency_seconds": "per_second",
        "rate of requests_total": "per_second",
        "rate of cpu_seconds_total": "cores",
        "error rate": "ratio",
    }
    assert unread == {"wait_duration_seconds_total", "odd name_latency_seconds"}


def test_every_probe_is_valid_promql(tmp_path):
    probes = [*conventions().probes, *generic_probes(NAMES)[0]]
    queries = [p.promql(["app"], where, 60, 30) for p in probes for where in ([], ['app="x"'])]
    rules = [{"record": f"q{number}", "expr": query} for number, query in enumerate(queries)]
    path = tmp_path / "rules.yml"
    path.write_text(json.dumps({"groups": [{"name": "probes", "rules": rules}]}))

    command = [servers.required("promtool"), "check", "rules", path]
    checked = subprocess.run(command, capture_output=True, text=True)

    assert f"SUCCESS: {len(queries)} rules found" in checked.stdout, checked.stderr
