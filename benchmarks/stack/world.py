"""The services, who calls whom, and the planted fault. The seed decides them all."""

import itertools
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

HOUR = 3600
END = int(datetime(2025, 3, 12, 16, tzinfo=UTC).timestamp())
FAULT_SECONDS = 35 * 60
_SUBJECTS = (
    "account address auction basket billing booking catalog coupon courier customer delivery "
    "fraud gift identity inventory invoice ledger loyalty media message order partner payment "
    "pricing refund review search shipping supplier tax"
)
_ROLES = (
    "service api gateway worker store sync router planner indexer registry importer exporter "
    "scheduler validator tracker resolver archive notifier reporter broker"
)
_NAMESPACES = ("shop", "finance", "logistics", "platform")
# The letters from which Kubernetes makes the ends of pods' names.
_POD_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


@dataclass(frozen=True)
class Size:
    services: int
    series: int
    log_lines: int
    window_hours: int
    scrape_seconds: int = 15


@dataclass(frozen=True)
class StackPod:
    name: str
    instance: str


@dataclass
class StackService:
    name: str
    namespace: str
    pods: list[StackPod]
    requests_per_second: float
    median_seconds: float
    log_layout: str
    callers: list["StackService"] = field(default_factory=list, repr=False)
    # The share of the fault's delay that reaches this service.
    exposure: float = 0.0

    @property
    def subject(self) -> str:
        return self.name.partition("-")[0]


class StackWorld:
    def __init__(self, size: Size, seed: int) -> None:
        self.size, self.seed = size, seed
        self.end = END
        self.start = END - size.window_hours * HOUR
        self.baseline_start = self.start - HOUR
        rng = random.Random(seed)
        self.services = [
            _service(name, number, rng) for number, name in enumerate(_names(size.services, rng))
        ]
        for number, service in enumerate(self.services[1:], 1):
            callers = min(number, rng.randint(1, 2))
            service.callers = rng.sample(self.services[:number], callers)
        self.faulty = rng.choice(self.services[1:])
        _expose(self.faulty, 1.0)
        self.onset = self.start + round((self.end - self.start) * rng.uniform(0.4, 0.6))

    def severity(self, times: Floats) -> Floats:
        """Return the fault's severity, from 0 to 1. It builds up in a minute, and clears in one."""
        nearest_edge = np.minimum(times - self.onset, self.onset + FAULT_SECONDS - times)
        return np.clip(nearest_edge / 60, 0, 1)


def _names(count: int, rng: random.Random) -> list[str]:
    pairs = itertools.product(_ROLES.split(), _SUBJECTS.split())
    plain = [f"{subject}-{role}" for role, subject in pairs]
    numbered = (f"{name}-v{version}" for version in itertools.count(2) for name in plain)
    return rng.sample(list(itertools.islice(itertools.chain(plain, numbered), count)), count)


def _service(name: str, number: int, rng: random.Random) -> StackService:
    def letters(count: int) -> str:
        return "".join(rng.choices(_POD_LETTERS, k=count))

    replica_set = f"{name}-{letters(10)}"
    pods = [
        StackPod(f"{replica_set}-{letters(5)}", f"10.{number // 250}.{number % 250}.{10 + n}:8080")
        for n in range(rng.randint(2, 4))
    ]
    return StackService(
        name,
        namespace=rng.choice(_NAMESPACES),
        pods=pods,
        requests_per_second=rng.uniform(15, 120),
        median_seconds=rng.uniform(0.015, 0.09),
        log_layout=rng.choice(("logback", "json", "logfmt")),
    )


def _expose(service: StackService, share: float) -> None:
    if share > max(service.exposure, 0.05):
        service.exposure = share
        for caller in service.callers:
            _expose(caller, share * 0.4)
