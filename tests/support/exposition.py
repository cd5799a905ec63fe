"""Writes simulated signals as the raw counters and gauges that an application would expose."""

import json
import math

import numpy as np

from opsagent.demo import shop
from opsagent.demo.simulation import SERVICES

BOUNDS = [round(0.004 * 1.3**power, 4) for power in range(30)]
LOG_SPREAD, Z_99 = 0.6, 2.326


class Exposition:
    def __init__(self, times):
        self.times = times
        self.step = times[1] - times[0]
        self.series, self.histograms = [], []

    def gauge(self, name, labels, values):
        """Add a gauge. A NaN is a sample that was never scraped."""
        values = np.broadcast_to(values, self.times.shape)
        scraped = ~np.isnan(values)
        if scraped.any():
            self.series.append((name, labels, self.times[scraped], values[scraped]))

    def counter(self, name, labels, per_second):
        """Add a counter that, like a labelled one, does not exist before its first event."""
        # A scrape sees what happened before it.
        rates = np.broadcast_to(per_second, self.times.shape)
        total = np.cumsum(np.concatenate([rates[:1], rates[:-1]])) * self.step
        self.gauge(name, labels, np.where(total > 0, total, np.nan))

    def requests(self, name, labels, per_second, p99, buckets=True, unit=1):
        """Add log-normal durations with this 99th percentile. `unit` is 1000 for milliseconds."""
        centre = np.broadcast_to(np.log(p99) - Z_99 * LOG_SPREAD, self.times.shape)
        self.counter(f"{name}_count", labels, per_second)
        self.counter(f"{name}_sum", labels, unit * per_second * np.exp(centre + LOG_SPREAD**2 / 2))
        for bound in [*BOUNDS, math.inf] if buckets else []:
            z = (math.log(bound) - centre) / LOG_SPREAD / math.sqrt(2)
            share = np.maximum((1 + np.array([math.erf(x) for x in z])) / 2, 1e-9)
            le = "+Inf" if bound == math.inf else f"{bound * unit:g}"
            self.counter(f"{name}_bucket", labels | {"le": le}, per_second * share)

    def native(self, name, labels, per_second, seconds):
        """A native histogram in which every request takes about `seconds`."""
        self.histograms.append(
            (name, labels, per_second, np.broadcast_to(seconds, len(self.times)))
        )

    def __str__(self):
        lines = []
        for name, labels, times, values in self.series:
            inner = ",".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in labels.items())
            pairs = zip(times.tolist(), values.tolist(), strict=True)
            lines += [f"{name}{{{inner}}} {value:.10g} {time:.0f}\n" for time, value in pairs]
        return "".join(lines) + "# EOF\n"


def micrometer_shop(world, span):
    out = Exposition(np.arange(span.start, span.end, 15.0))
    for service in SERVICES:
        signals = shop.service_metrics(world, service, out.times)
        target = {"application": service.name, "job": "spring", "instance": f"{service.name}:8080"}
        failing = signals["error_ratio"]
        for status, share in (("200", 1 - failing), ("503", failing)):
            labels = target | {"uri": service.route, "status": status}
            rate = signals["requests_per_second"] * share
            out.requests(
                "http_server_requests_seconds", labels, rate, signals["latency_p99_seconds"]
            )
        out.gauge("up", {"job": "spring", "instance": target["instance"]}, 1)
        out.gauge("process_cpu_usage", target, signals["cpu_usage_ratio"])
        for space, share in (("G1 Eden Space", 0.4), ("G1 Old Gen", 0.6)):
            labels = target | {"area": "heap", "id": space}
            out.gauge("jvm_memory_used_bytes", labels, share * signals["heap_used_bytes"])
        if size := service.pool_size:
            pool = target | {"pool": "HikariPool-1"}
            out.gauge("hikaricp_connections_active", pool, signals["pool_usage_ratio"] * size)
            out.gauge("hikaricp_connections_max", pool, size)
            out.gauge("hikaricp_connections_pending", pool, signals["pool_waiting_threads"])
    return str(out)


def requests_served(service, end, failing_for=0):
    """Two hours of one service's requests, of which a third fail in the last seconds."""
    lines = []
    for code in (200, 500):
        total = 0
        for time in range(int(end) - 7200, int(end) + 1, 15):
            failed = 100 if time > end - failing_for else 0
            total += failed if code == 500 else 300 - failed + time % 7
            lines.append(f'http_requests_total{{job="{service}",code="{code}"}} {total} {time}')
    return "\n".join([*lines, "# EOF\n"])
