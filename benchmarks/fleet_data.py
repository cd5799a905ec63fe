"""A hundred noisy services: two healthy days, then a fault every two hours, all from one seed.

The figures describe ordinary services. Do not tune them to opsagent's thresholds.
"""

import json
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from stack.metrics import Series
from stack.world import HOUR, Floats, Size, StackWorld

Ints = NDArray[np.int64]

MINUTE = 60
DAY = 24 * HOUR
SERVICES = 100
SCRAPE_SECONDS = 30
START = int(datetime(2025, 3, 10, tzinfo=UTC).timestamp())
FIRST_ASKED = START + 3 * HOUR
HEALTHY_END = START + 2 * DAY
MAX_HOURS = (HEALTHY_END - FIRST_ASKED) // HOUR


@dataclass(frozen=True)
class PlantedFault:
    """A fault that shows in only the metrics or only the logs, so that each source is tested."""

    name: str
    seconds: int
    failing: float = 0
    unauthorized: float = 0
    # The share of requests that take about _STALL_SECONDS.
    stalled: float = 0
    latency: float = 1
    traffic: float = 1
    text: str = ""
    # Without a level, the text is written as it is, outside the service's layout.
    level: str = ""
    repeats: int = 0
    start: int = 0


_PANIC = (
    "panic: runtime error: invalid memory address or nil pointer dereference\n"
    "goroutine {n} [running]:\n"
    "main.(*Handler).ServeHTTP(0x0, 0xc000{n})\n"
    "\t/src/handler.go:87 +0x1d"
)
_FAULTS = (
    PlantedFault("5% fail for 10 min", 10 * MINUTE, failing=0.05),
    PlantedFault("all fail for 30 s", 30, failing=1),
    PlantedFault("4x latency for 15 min", 15 * MINUTE, latency=4),
    PlantedFault("5% take 5 s for 15 min", 15 * MINUTE, stalled=0.05),
    PlantedFault("80% get 401 for 10 min", 10 * MINUTE, unauthorized=0.8),
    PlantedFault("a tenth of the traffic for 20 min", 20 * MINUTE, traffic=0.1),
    PlantedFault(
        "new error line, 60/min for 10 min",
        10 * MINUTE,
        text="could not save record {id}: column tax_region does not exist",
        level="error",
        repeats=600,
    ),
    PlantedFault(
        "connection refused with no level, 30/min for 10 min",
        10 * MINUTE,
        text="dial tcp 10.9.0.14:5432: connect: connection refused",
        repeats=300,
    ),
    PlantedFault("4 panics in 10 min", 10 * MINUTE, text=_PANIC, repeats=4),
)
# It never ends. `seconds` is the least time for which it has lasted when the question is asked.
_VANISHES = PlantedFault("vanishes", 10 * MINUTE)
_NO_FAULT = PlantedFault("none", 0)
# A calm hour lies before each hour with a fault, as its baseline.
_FAULT_SPACING = 2 * HOUR
END = HEALTHY_END + (len(_FAULTS) + 1) * _FAULT_SPACING
_TIMES = np.arange(START, END + 1, SCRAPE_SECONDS, dtype=float)
# In requests a second, at night too: even the shortest fault then hits about 150 requests.
_MIN_VICTIM_RATE = 5
_STALL_SECONDS = 5

_CODES = ("500", "503", "400", "401", "404", "200")
_BUCKETS = ("0.01", "0.025", "0.05", "0.1", "0.25", "0.5", "1", "2.5", "5", "10", "+Inf")
# No request outlasts a timeout of 30 s.
_EDGES = np.array([0, *map(float, _BUCKETS[:-1]), 30])
# What Prometheus appends to each series of a target that is gone.
_STALE = np.array([0x7FF0000000000002], dtype=np.uint64).view(np.float64)

_INFO = (
    "request completed path=/v1/items/{n} status=200 duration={ms}ms",
    "refreshed {n} cache entries in {ms}ms",
    "published event {id} to the outbox",
    "session {id} opened for user {n}",
    "flushed batch of {ms} records",
)
_WARNINGS = (
    "slow query took {n}ms",
    "retrying request {id} after {ms}ms",
    "client {n} used a deprecated API version",
    "rate limit reached for tenant {ms}",
    "token of user {n} has expired",
    "ignoring unknown field in message {id}",
)
_ERRORS = (
    "request {id} failed: context canceled",
    "failed to write response: broken pipe",
    "could not parse payload of request {id}: unexpected end of JSON input",
    "duplicate key value violates unique constraint for record {n}",
    "webhook delivery {id} failed with status 410",
    "upstream call timed out after {n}ms",
)
_BURSTS = (
    "failed to export {ms} spans: context deadline exceeded",
    "read from 10.8.0.{octet}:6379 failed: connection reset by peer",
    "optimistic lock failed for record {n}, will retry",
    "offset commit failed for partition {octet}: group is rebalancing",
    "rejected message {id}: invalid signature",
    "watch stream closed unexpectedly, reconnecting",
)


class FleetLine(NamedTuple):
    time: float
    service: str
    text: str


class FleetQuestion(NamedTuple):
    """A question about the hour before `now`. A healthy hour has no service and no fault."""

    now: int
    service: str | None = None
    fault: str | None = None


class HourlyJob(NamedTuple):
    starts: Floats
    seconds: Floats
    traffic: float
    latency: float
    cores: float


class Fleet:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        named = StackWorld(Size(SERVICES, series=0, log_lines=0, window_hours=0), seed).services
        self.services = [
            FleetService(service.name, [pod.instance for pod in service.pods], (seed, number))
            for number, service in enumerate(named)
        ]
        rng = random.Random(seed)
        # A service that came back would be a second change, in the next fault's baseline.
        faults = [*rng.sample(_FAULTS, len(_FAULTS)), _VANISHES]
        busy = [each for each in self.services if each.rate * (1 - each.swing) >= _MIN_VICTIM_RATE]
        victims = rng.sample(busy, len(faults))
        self.faulty_hours: list[FleetQuestion] = []
        for number, (fault, service) in enumerate(zip(faults, victims, strict=True), 1):
            now = HEALTHY_END + number * _FAULT_SPACING
            start = rng.randint(now - 50 * MINUTE, now - max(fault.seconds, 5 * MINUTE))
            service.fault = replace(fault, start=start)
            if fault is _VANISHES:
                service.end = start
            self.faulty_hours.append(FleetQuestion(now, service.name, fault.name))

    def healthy_hours(self, count: int) -> list[FleetQuestion]:
        """Pick an hour in each equal part of the two days, at any minute so that some cut a job."""
        rng = random.Random(self.seed)
        part = MAX_HOURS * 60 // count
        return [
            FleetQuestion(FIRST_ASKED + (number * part + rng.randint(60, part)) * MINUTE)
            for number in range(count)
        ]


class FleetService:
    def __init__(self, name: str, addresses: list[str], seed: tuple[int, int]) -> None:
        self.name = name
        self.fault = _NO_FAULT
        self.end = END
        self._rng = rng = np.random.default_rng(seed)
        self.rate = self._log_uniform(0.1, 200)
        self.swing = rng.uniform(0.2, 0.6)
        self._peak = rng.normal(14, 2) * HOUR
        self._instances = addresses[: 1 if self.rate < 1 else 2 if self.rate < 50 else 3]
        self._layout = rng.choice(("logfmt", "json", "plain"))
        self._job = self._hourly_job()

    @property
    def times(self) -> Floats:
        """The scrape times. A service that vanishes has one more sample, which marks it stale."""
        return _TIMES[: np.searchsorted(_TIMES, self.end, side="right") + 1]

    def series(self) -> Iterator[Series]:
        kept = len(self.times)
        for labels, values in self._all_series():
            yield labels, values if self.end == END else np.append(values[: kept - 1], _STALE)

    def lines(self) -> Iterator[FleetLine]:
        for times, level, text in self._all_lines():
            times = times[(times > START) & (times < self.end)]
            numbers = self._rng.integers(0, 2**32, len(times))
            for time, number in zip(times.tolist(), numbers.tolist(), strict=True):
                message = text.format(
                    id=f"{number:08x}",
                    n=1000 + number % 9000,
                    ms=5 + number % 397,
                    octet=number % 31,
                )
                for index, part in enumerate(message.split("\n")):
                    line = self._format_line(time, level, part)
                    yield FleetLine(time + index * 1e-5, self.name, line)

    def _hourly_job(self) -> HourlyJob:
        rng = self._rng
        hours = np.arange(START, END, HOUR) if rng.random() < 0.25 else np.array([])
        return HourlyJob(
            starts=hours + rng.integers(60) * MINUTE + rng.uniform(0, 20, len(hours)),
            seconds=rng.uniform(2, 5) * MINUTE * rng.lognormal(0, 0.2, len(hours)),
            traffic=rng.uniform(1.5, 3),
            latency=rng.uniform(1.3, 2.5),
            cores=rng.uniform(0.2, 0.8),
        )

    def _all_series(self) -> Iterator[Series]:
        rng, job, fault = self._rng, self._job, self.fault
        working = _covered(job.starts, job.seconds)
        faulty = _covered(np.array([fault.start]), np.array([fault.seconds]))
        load = self._daily_load(_TIMES) * self._drift(0.08, 20 * MINUTE) * self._drift(0.05, MINUTE)
        load *= (1 + (job.traffic - 1) * working) * (1 + (fault.traffic - 1) * faulty)
        expected = self.rate * load * SCRAPE_SECONDS / len(self._instances)
        shares = self._code_shares(faulty)
        median = self._log_uniform(0.015, 0.15) * self._drift(0.08, 10 * MINUTE)
        median *= (1 + (job.latency - 1) * working) * (1 + (fault.latency - 1) * faulty)
        shape = rng.uniform(2.5, 4)
        # Cache misses and the like: a few requests take several times as long.
        slow_share, slow_median = rng.uniform(0.003, 0.02), median * rng.uniform(4, 8)
        idle_cores, cpu_per_request = rng.uniform(0.005, 0.05), self._log_uniform(0.001, 0.01)
        memory = self._log_uniform(60, 1500) * 2**20
        for instance in self._instances:
            requests = rng.poisson(expected)
            stalled = rng.binomial(requests, fault.stalled * faulty)
            slow = rng.binomial(requests - stalled, slow_share)
            parts = (
                self._durations(requests - stalled - slow, median, shape),
                self._durations(slow, slow_median, shape),
                self._durations(stalled, np.array([_STALL_SECONDS]), 6),
            )
            buckets = sum(counts for counts, _ in parts).cumsum(axis=1)
            cpu = (idle_cores + job.cores * working) * SCRAPE_SECONDS + cpu_per_request * requests
            counters = [
                ("http_request_duration_seconds_count", {}, requests),
                ("http_request_duration_seconds_sum", {}, sum(seconds for _, seconds in parts)),
                ("process_cpu_seconds_total", {}, (cpu * self._drift(0.1, MINUTE)).round(2)),
            ]
            for code, counts in zip(_CODES, rng.multinomial(requests, shares).T, strict=True):
                counters.append(("http_requests_total", {"code": code}, counts))
            for bound, counts in zip(_BUCKETS, buckets.T, strict=True):
                counters.append(("http_request_duration_seconds_bucket", {"le": bound}, counts))
            target = {"job": self.name, "instance": instance}
            for name, labels, increases in counters:
                yield {"__name__": name, **target, **labels}, increases.cumsum(dtype=float)
            resident = memory * self._drift(0.04, 2 * HOUR) * self._drift(0.02, MINUTE)
            yield {"__name__": "process_resident_memory_bytes", **target}, resident // 4096 * 4096
            yield {"__name__": "up", **target}, np.ones(len(_TIMES))

    def _code_shares(self, faulty: Floats) -> Floats:
        """Return the status codes' shares: a row for each scrape, a column for each of _CODES."""
        rng = self._rng
        failed = self._log_uniform(0.0002, 0.002) * self._drift(0.2, 15 * MINUTE)
        refused = rng.uniform(0.01, 0.05) * self._drift(0.15, 15 * MINUTE)
        shares = np.column_stack(
            [
                np.outer(failed, rng.dirichlet([3, 1])),
                np.outer(refused, rng.dirichlet([2, 2, 4])),
                1 - failed - refused,
            ]
        )
        for code, share in (("500", self.fault.failing), ("401", self.fault.unauthorized)):
            shares *= (1 - share * faulty)[:, None]
            shares[:, _CODES.index(code)] += share * faulty
        return shares

    def _durations(self, requests: Ints, median: Floats, shape: float) -> tuple[Ints, Floats]:
        """Return each scrape's bucket counts and total seconds, for log-logistic durations."""
        longer = 1 / (1 + (_EDGES / median[:, None]) ** shape)
        longer[:, -1] = 0
        counts = self._rng.multinomial(requests, -np.diff(longer))
        # Drawing each request would take minutes, so a bucket's mean is drawn around its median.
        middle = (longer[:, :-1] + longer[:, 1:]) / 2
        typical = median[:, None] * (1 / middle - 1) ** (1 / shape)
        means = typical * self._rng.lognormal(0, 0.2 / np.sqrt(np.maximum(counts, 1)))
        return counts, (counts * means.clip(_EDGES[:-1], _EDGES[1:])).sum(axis=1)

    def _all_lines(self) -> Iterator[tuple[Floats, str, str]]:
        """Yield times, level and text. Logging each request would take billions of lines."""
        rng, job, fault = self._rng, self._job, self.fault
        for level, texts, per_hour in (
            ("info", _INFO, self._log_uniform(10, 60)),
            ("warn", _WARNINGS, self._log_uniform(2, 60)),
            ("error", _ERRORS, self._log_uniform(0.5, 30)),
        ):
            # Uneven shares leave some texts so rare that an hour's baseline lacks them.
            for index, share in zip(
                rng.permutation(len(texts))[:3], rng.dirichlet([1, 1, 1]), strict=True
            ):
                yield self._steady(per_hour * share), level, texts[index]
        if rng.random() < 0.4:
            yield self._bursts(), "error", _BURSTS[rng.integers(len(_BURSTS))]
        yield job.starts, "info", "hourly reconciliation started, run {id}"
        for done in (0.2, 0.4, 0.6, 0.8):
            yield job.starts + done * job.seconds, "info", "reconciled {n} records"
        yield job.starts + job.seconds, "info", "hourly reconciliation finished"
        yield fault.start + rng.uniform(0, fault.seconds, fault.repeats), fault.level, fault.text

    def _steady(self, per_hour: float) -> Floats:
        expected = per_hour * self._daily_load(_TIMES) * SCRAPE_SECONDS / HOUR
        ends = np.repeat(_TIMES, self._rng.poisson(expected))
        return ends - self._rng.uniform(0, SCRAPE_SECONDS, len(ends))

    def _bursts(self) -> Floats:
        rng = self._rng
        gap, size = self._log_uniform(15 * MINUTE, 2 * HOUR), self._log_uniform(5, 50)
        # Twice as many as fit on average, so that they last to the end.
        count = 2 * math.ceil((END - START) / gap)
        starts = START + rng.gamma(2, gap / 2, count).cumsum()
        sizes = np.ceil(size * rng.lognormal(0, 0.6, count)).astype(int)
        seconds = np.repeat(rng.uniform(5, 90, count), sizes)
        return np.repeat(starts, sizes) + rng.uniform(0, seconds)

    def _format_line(self, time: float, level: str, message: str) -> str:
        if not level:
            return message
        stamp = datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")
        if self._layout == "json":
            return json.dumps({"time": stamp, "level": level, "msg": message})
        if self._layout == "logfmt":
            return f'ts={stamp} level={level} msg="{message}"'
        return f"{stamp} {level.upper():5} [{self.name}] {message}"

    def _daily_load(self, times: Floats) -> Floats:
        return 1 + self.swing * np.cos(2 * np.pi * (times - self._peak) / DAY)

    def _drift(self, spread: float, seconds: float) -> Floats:
        """Return a factor near 1 for each scrape, which stays similar for about `seconds`."""
        weights = np.exp(-np.arange(0, 5 * seconds, SCRAPE_SECONDS) / seconds)
        noise = self._rng.normal(size=len(_TIMES) + len(weights) - 1)
        return np.exp(spread * np.convolve(noise, weights / np.linalg.norm(weights), "valid"))

    def _log_uniform(self, low: float, high: float) -> float:
        return math.exp(self._rng.uniform(math.log(low), math.log(high)))


def _covered(starts: Floats, seconds: Floats) -> Floats:
    """Return the share of each scrape interval that lies in one of these periods."""
    elapsed = np.clip(_TIMES[:, None] - starts, 0, seconds).sum(axis=1)
    return np.diff(elapsed, prepend=0) / SCRAPE_SECONDS
