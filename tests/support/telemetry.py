"""Small made-up incidents, written as the files that --from reads."""

import json
import random
from datetime import datetime
from itertools import pairwise

from opsagent.domain.logs import LogLine
from opsagent.util.units import DAY, HOUR, MINUTE

DEMO_NOW = "2026-03-11T09:00:00+01:00"
DEMO_FLAGS = ("--now", DEMO_NOW, "--tz", "Europe/Berlin")
DEMO_QUESTION = "why was order-service slow last night at 22:00?"

ONSET = datetime.fromisoformat("2026-02-10T12:00:00Z").timestamp()
USUAL = {
    "latency_p99_seconds": 0.1,
    "error_ratio": 0.001,
    "requests_per_second": 50,
    "cpu_usage_cores": 0.3,
    "memory_bytes": 4e8,
}


def seconds_from(text, expected):
    return abs(datetime.fromisoformat(text).timestamp() - expected)


class Telemetry:
    """Metrics and logs from 75 minutes before `onset` to 30 minutes after it."""

    def __init__(self, folder, onset=ONSET):
        self.folder, self.onset = folder, onset
        self.start, self.end = onset - 75 * MINUTE, onset + HOUR / 2
        self.rows, self.lines, self.calls = [], [], []
        self._chance = random.Random(7)

    def metric(
        self, service, name, usual, faulty=None, *, since=0, until=DAY, days_ago=0, end=None
    ):
        """Add a metric that is `faulty` from `since` to `until`, in seconds from the onset."""
        for time in range(int(self.start), int(end or self.end) + 1, 30):
            hit = faulty is not None and since <= time - self.onset < until
            value = (faulty if hit else usual) * self._chance.gauss(1, 0.03)
            self.rows.append((time - days_ago * DAY, service, name, value))
        return self

    def service(self, service, *, since=0, until=DAY, days_ago=0, end=None, **faulty):
        for name, usual in USUAL.items():
            when = {"since": since, "until": until, "days_ago": days_ago, "end": end}
            self.metric(service, name, usual, faulty.get(name), **when)
        return self

    def log(self, service, text, per_minute, *, since=-DAY, until=DAY, days_ago=0):
        """Add log events. Each line of `text` is its own entry, and {n} varies between events."""
        first, last = max(self.start, self.onset + since), min(self.end, self.onset + until)
        for index in range(round((last - first) / MINUTE * per_minute)):
            time = first + 0.25 + index * MINUTE / per_minute - days_ago * DAY
            entries = text.replace("{n}", str(self._chance.randrange(10**6))).split("\n")
            self.lines += [
                LogLine(round(time + n / 1e4, 4), service, entry) for n, entry in enumerate(entries)
            ]
        return self

    def call(self, *chain):
        self.calls += pairwise(chain)
        return self

    def flags(self):
        self.folder.mkdir(exist_ok=True)
        if self.rows:
            rows = [("time", "service", "metric", "value"), *self.rows]
            self._write("metrics.csv", (",".join(map(str, row)) for row in rows))
        if self.lines:
            records = (
                {"time": t, "service": name, "line": text} for t, name, text, _ in self.lines
            )
            self._write("logs.jsonl", map(json.dumps, records))
        if self.calls:
            self._write("calls.csv", map(",".join, [("caller", "callee"), *self.calls]))
        return "--from", self.folder, "--at", int(self.onset)

    def _write(self, name, lines):
        (self.folder / name).write_text("\n".join(lines) + "\n", "utf-8")
