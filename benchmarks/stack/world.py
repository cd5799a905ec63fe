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
class Pod:
    name: str
    instance: str


@dataclass
class Service:
    name: str
    namespace: str
    pods: list[Pod]
    requests_per_second: float
    median_seconds: float
    log_layout: str
    callers: list["Service"] = field(default_factory=list, repr=False)
    # The share of the fault's delay that reaches this service.
    exposure: float = 0.0

    @property
    def subject(self) -> str:
        return self.name.partition("-")[0]


class World:
    def __init__(self, size: Size, seed: int) -> None:
        self.size, self.seed = size, seed
        self.end = END
        self.start = END - size.window_hours * HOUR
        self.baseline_start = self.start - HOUR
        chance = random.Random(seed)
        self.services = [
            _service(name, number, chance)
            for number, name in enumerate(_names(size.services, chance))
        ]
        for number, service in enumerate(self.services[1:], 1):
            callers = min(number, chance.randint(1, 2))
            service.callers = chance.sample(self.services[:number], callers)
        self.faulty = chance.choice(self.services[1:])
        _expose(self.faulty, 1.0)
        self.onset = self.start + round((self.end - self.start) * chance.uniform(0.4, 0.6))

    def severity(self, times: Floats) -> Floats:
        """From 0 to 1: the fault builds up in a minute, and clears in one."""
        nearest_edge = np.minimum(times - self.onset, self.onset + FAULT_SECONDS - times)
        return np.clip(nearest_edge / 60, 0, 1)


def _names(count: int, chance: random.Random) -> list[str]:
    pairs = itertools.product(_ROLES.split(), _SUBJECTS.split())
    plain = [f"{subject}-{role}" for role, subject in pairs]
    numbered = (f"{name}-v{version}" for version in itertools.count(2) for name in plain)
    return chance.sample(list(itertools.islice(itertools.chain(plain, numbered), count)), count)


def _service(name: str, number: int, chance: random.Random) -> Service:
    def letters(count: int) -> str:
        return "".join(chance.choices(_POD_LETTERS, k=count))

    replica_set = f"{name}-{letters(10)}"
    pods = [
        Pod(f"{replica_set}-{letters(5)}", f"10.{number // 250}.{number % 250}.{10 + n}:8080")
        for n in range(chance.randint(2, 4))
    ]
    return Service(
        name,
        namespace=chance.choice(_NAMESPACES),
        pods=pods,
        requests_per_second=chance.uniform(15, 120),
        median_seconds=chance.uniform(0.015, 0.09),
        log_layout=chance.choice(("logback", "json", "logfmt")),
    )


def _expose(service: Service, share: float) -> None:
    if share > max(service.exposure, 0.05):
        service.exposure = share
        for caller in service.callers:
            _expose(caller, share * 0.4)
