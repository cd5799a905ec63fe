"""The verdict and the suspects."""

from enum import StrEnum

from pydantic import Field

from opsagent.domain.model import Model
from opsagent.domain.rules import Rule
from opsagent.util.units import Instant


class Verdict(StrEnum):
    INCIDENT = "incident"
    HEALTHY = "healthy"
    INCONCLUSIVE = "inconclusive"
    OUT_OF_SCOPE = "out_of_scope"


class Kind(StrEnum):
    CONNECTION_POOL = "connection-pool"
    CPU = "cpu"
    MEMORY = "memory"
    DISK = "disk"
    NETWORK = "network"
    CRASH = "crash"
    CHANGE = "change"
    TRAFFIC = "traffic"
    QUEUE_LAG = "queue-lag"
    DNS = "dns"
    CERTIFICATE = "certificate"
    ERRORS = "errors"
    LATENCY = "latency"
    UNKNOWN = "unknown"


class Confidence(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"


class Adjustment(Model):
    """What one rule did to a suspect's score."""

    rule: str
    factor: float
    evidence: tuple[str, ...]


class Suspect(Model):
    service: str
    full_name: str | None = None  # such as shop/checkout, where the service has a namesake
    labels: dict[str, str] = Field(default_factory=dict)
    kind: Kind
    trigger: str | None = None
    confidence: Confidence
    onset: Instant | None = None
    ended: Instant | None = None
    evidence: tuple[str, ...]  # what decides the kind comes first
    affects: tuple[str, ...] = ()  # callers whose symptoms it explains
    path: tuple[str, ...] = ()  # the calls from where it was felt down to this service
    measured: bool = True  # false where it has no telemetry, and its callers' evidence is cited
    # The score ranks it, and is the severity times all factors. Older stored reports have neither.
    severity: float | None = None
    score: float | None = None
    adjustments: tuple[Adjustment, ...] = ()

    @property
    def who(self) -> str:
        return self.full_name or self.service


class Deduction(Model):
    """A step from the evidence to a place, which the report shows as an inference."""

    rule: Rule
    service: str
    others: tuple[str, ...]  # its callers, victims or rivals
    evidence: tuple[str, ...]


class Episode(Model):
    """One stretch of trouble in the window, and the service most likely behind it."""

    service: str
    kind: Kind
    verdict: Verdict  # what it would be by itself
    onset: Instant | None = None
    ended: Instant | None = None
    affects: tuple[str, ...] = ()
    evidence: tuple[str, ...]


class Coverage(Model):
    """Which of errors, latency, traffic, saturation and logs were checked for one service."""

    service: str
    checked: tuple[str, ...]
    unchecked: dict[str, str]  # with the reason for each


class Diagnosis(Model):
    verdict: Verdict
    suspects: tuple[Suspect, ...] = ()
    elsewhere: tuple[Suspect, ...] = ()
    deductions: tuple[Deduction, ...] = ()
    episodes: tuple[Episode, ...] = ()  # by onset
    coverage: tuple[Coverage, ...] = ()

    @property
    def onset(self) -> float | None:
        return self.suspects[0].onset if self.suspects else None
