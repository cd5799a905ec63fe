"""The verdict, the suspects, the rules behind them, and a team's own thresholds."""

import re
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import cache
from typing import Annotated, ClassVar

from pydantic import Field, PlainSerializer, PlainValidator, WithJsonSchema

from opsagent.domain.causes import CAUSE_ENTRIES, KIND_NAME, Cause
from opsagent.domain.model import Model
from opsagent.domain.products import Role
from opsagent.util.units import Instant


class Rule(StrEnum):
    # Each member is a rule's name in reports, and the explanation that is shown beside it.
    meaning: str

    def __new__(cls, name: str, meaning: str = "") -> "Rule":
        rule = str.__new__(cls, name)
        rule._value_, rule.meaning = name, meaning
        return rule

    # Severity
    WEAK_SIGNAL = "weak-signal", "this signal often moves for harmless reasons"
    BRIEF = "brief", "it recovered within minutes, and there are no counts to weigh it by"
    LITTLE_TRAFFIC = "little-traffic", "it serves far fewer requests than the service asked about"
    DOUBT_ONLY = "doubt-only", "this is enough for a doubt, but not for an incident"
    NO_IMPACT = "no-impact", "its latency and errors stayed normal"
    STANDING = "standing", "the fault is older than the baseline, and was not asked about"
    CHANCE = "chance", "among this many services, such a change can be chance"
    TOLERANCE = "tolerance", "the setting `thresholds` says how much matters"
    # Excuses
    RECURRING = "recurring", "it has happened again and again before"
    FIXED_BY_RELEASE = "fixed-by-release", "a release ended it as the window began"
    WARM_UP = "warm-up", "new replicas were warming up"
    CLIENT_HANG_UP = "client-hang-up", "clients hung up, and requests were served as usual"
    HARMLESS_BURST = "harmless-burst", "a burst of error lines passed, and no more requests failed"
    LOAD = "load", "it only followed the traffic, which was served as usual"
    EXTRA_REQUESTS = "extra-requests", "as many requests succeeded as before"
    CHRONIC = "chronic", "it was there all along, in a service that was not asked about"
    MEASURED_BETTER = "measured-better", "a metric measures this better than log lines do"
    TRAFFIC_DIP = "traffic-dip", "traffic fell by less than half, in a service not asked about"
    RETRY_STORM = "retry-storm", "retries caused it"
    # Attribution
    EXPLAINED_BY_CALLEE = "explained-by-callee", "a service that it calls explains it"
    EXPLAINS_CALLERS = "explains-callers", "it explains the symptoms of its callers"
    NOT_FELT_BY_CALLERS = "not-felt-by-callers", "none of its callers felt it"
    MIRROR = "mirror", "a busier service shows the same, as one behind a proxy would"
    INDIRECT = "indirect", "lost traffic or an unknown figure says little about where the fault is"
    BESIDE_A_CRASH = "beside-a-crash", "its errors began as another service stopped"
    TIMING = "timing", "it began or ended well away from the time asked about"
    JUST_RELEASED = "just-released", "it was released just before, and its rival was not"
    INFERRED_CALL = "inferred-call", "a caller's error lines name it"
    NAMED_BY_CALLERS = "named-by-callers", "error lines name the target of failed calls"
    NAMED_AND_TROUBLED = "named-and-troubled", "error lines name a callee that was in trouble"
    UNSEEN_CALLEE = "unseen-callee", "a callee has no telemetry that could clear it"
    SHARED_CALLEE = "shared-callee", "services that broke together share a callee"
    FAULT = "fault", "a service's own state shows a fault that explains the others"
    DATASTORE_FAULT = "datastore-fault", "a datastore was in trouble just as its clients broke"
    CLIENT_MISTAKE = "client-mistake", "a working datastore refused a client's own mistakes"
    FULL_VOLUME = "full-volume", "a host's volume filled up just as services ran out of disk"
    PROXY = "proxy", "a proxy passes on the trouble of what is behind it"
    PROBE = "probe", "a probe or an exporter only reports the trouble of something else"
    POOLS_FILL_TOGETHER = "pools-fill-together", "several services' pools filled at once"
    SHARED_NODE = "shared-node", "a node was saturated just as several services broke"
    CAUSE_OVER_SYMPTOM = "cause-over-symptom", "only one service shows a cause"
    EARLIEST = "earliest", "one service broke well before the others"
    ALERTED = "alerted", "the value of one of the team's alerts crossed its threshold with it"
    HYPOTHESIS = "hypothesis", "the model proposed it, and code checked the evidence"
    # Labels
    POINTS_TO_CALLEE = "points-to-callee", "its own evidence points to something that it calls"
    RAN_WELL_AFTER_RELEASE = "ran-well-after-release", "something else changed at the onset"
    LOGS_ALONE = "logs-alone", "only log lines show it, and they name no cause"
    SURGE = "surge", "traffic rose no later than the trouble"


def meaning_of_rule(name: str) -> str:
    """Return a rule's explanation, or "" if a stored report names one that no longer exists."""
    return next((rule.meaning for rule in Rule if rule == name), "")


class Verdict(StrEnum):
    INCIDENT = "incident"
    HEALTHY = "healthy"
    INCONCLUSIVE = "inconclusive"
    OUT_OF_SCOPE = "out_of_scope"


class Kind(StrEnum):
    # There is one member for each entry of causes.toml: "queue-lag" becomes QUEUE_LAG.
    vars().update({name.upper().replace("-", "_"): name for name in CAUSE_ENTRIES})

    # These lines only declare, for mypy, the members that code names. A new kind needs none.
    CONNECTION_POOL: ClassVar["Kind"]
    CPU: ClassVar["Kind"]
    MEMORY: ClassVar["Kind"]
    DISK: ClassVar["Kind"]
    NETWORK: ClassVar["Kind"]
    CRASH: ClassVar["Kind"]
    CHANGE: ClassVar["Kind"]
    TRAFFIC: ClassVar["Kind"]
    QUEUE_LAG: ClassVar["Kind"]
    DNS: ClassVar["Kind"]
    CERTIFICATE: ClassVar["Kind"]
    LOCK: ClassVar["Kind"]
    CONFIG: ClassVar["Kind"]
    ROUTING: ClassVar["Kind"]
    ERRORS: ClassVar["Kind"]
    LATENCY: ClassVar["Kind"]
    UNKNOWN: ClassVar["Kind"]

    @classmethod
    @cache
    def named(cls, name: str) -> "Kind":
        """Return the kind of this name, which may be one that only a plugin knows."""
        if name in CAUSE_ENTRIES:
            return cls(name)
        if not re.match(KIND_NAME, name):
            raise ValueError("a kind is a short name in lower case")
        kind = str.__new__(cls, name)
        kind._name_ = kind._value_ = name
        return kind

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[[str], "Kind"], tuple[str]]:
        """Pickle it by name, as a plugin's kind is no member. `eval` sends reports that way."""
        return Kind.named, (str(self),)

    @property
    def cause(self) -> Cause:
        """The kind's entry in causes.toml. A plugin's kind has its advice in the evidence."""
        return CAUSE_ENTRIES.get(self) or replace(
            CAUSE_ENTRIES["unknown"],
            symptom=False,
            words=rf"\b{self.replace('-', '.')}",
            variants=(),
        )


AnyKind = Annotated[
    Kind,
    PlainValidator(lambda name: Kind.named(str(name))),
    PlainSerializer(str),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "string", "enum": list(CAUSE_ENTRIES)},
                {"type": "string", "pattern": KIND_NAME},
            ]
        }
    ),
]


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
    role: Role = Role.APPLICATION
    product: str | None = None  # such as postgres or nginx
    kind: AnyKind
    trigger: str | None = None  # the id of the change that set it off; a model may name a rare line
    confidence: Confidence
    onset: Instant | None = None
    ended: Instant | None = None
    evidence: tuple[str, ...]  # the facts that decide the kind come first
    affects: tuple[str, ...] = ()  # callers whose symptoms it explains
    path: tuple[str, ...] = ()  # the calls from where it was felt down to this service
    measured: bool = True  # false where it has no telemetry, and its callers' evidence is cited
    # The score is the severity times all factors, and sets the rank. Older reports have neither.
    severity: float | None = None
    score: float | None = None
    adjustments: tuple[Adjustment, ...] = ()
    by: str | None = None  # "model" if it is a model's hypothesis that code has checked

    @property
    def who(self) -> str:
        return self.full_name or self.service


class Standing(StrEnum):
    LEADS = "leads"  # it passed every check, and is the first suspect
    RANKED = "ranked"  # it passed every check, but the first suspect has more against it
    UNPROVEN = "unproven"  # nothing speaks against it, and too little for it
    REFUTED = "refuted"  # it is counted, but never shown


class Hypothesis(Model):
    """A cause that a model proposed, and how it stood up to the checks."""

    service: str
    kind: AnyKind
    trigger: str | None = None
    evidence: tuple[str, ...]
    standing: Standing = Standing.UNPROVEN
    reason: str = ""  # for its standing, written by code
    settle: str = ""  # what would settle it, written by the model


class Deduction(Model):
    """A step from the evidence to a place, which the report shows as an inference."""

    rule: Rule
    service: str
    others: tuple[str, ...]  # its callers, victims or rivals
    evidence: tuple[str, ...]


class Episode(Model):
    """One stretch of trouble in the window, and the service most likely behind it."""

    service: str
    kind: AnyKind
    verdict: Verdict  # the verdict if this were the only episode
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
    hypotheses: tuple[Hypothesis, ...] = ()

    @property
    def onset(self) -> float | None:
        return self.suspects[0].onset if self.suspects else None


class Tolerance(Model):
    """A value that is not set is left to opsagent's own thresholds."""

    error_rate: float | None = Field(default=None, gt=0, lt=1)
    slowdown: float | None = Field(default=None, gt=1, le=1000)


class Tolerances(Tolerance):
    services: dict[str, Tolerance] = Field(default_factory=dict)

    def of(self, service: str) -> Tolerance:
        """Return the service's thresholds, falling back on the general ones."""
        specific = self.services.get(service, self)
        return Tolerance(
            error_rate=specific.error_rate or self.error_rate,
            slowdown=specific.slowdown or self.slowdown,
        )
