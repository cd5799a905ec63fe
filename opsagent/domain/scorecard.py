"""The results of `eval`: the outcome of each labelled case, and the totals over all cases."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median
from typing import NamedTuple

from opsagent.domain.diagnosis import Confidence, Kind, Verdict
from opsagent.domain.report import Usage


class Miss(StrEnum):
    """The ways in which the result of a case can be wrong."""

    NO_REPORT = "no-report"
    WRONG_SERVICE = "wrong-service"
    NO_ALARM = "no-alarm"
    FALSE_ALARM = "false-alarm"
    NOT_HEALTHY = "not-healthy"


class ScoredSuspect(NamedTuple):
    service: str
    kind: Kind
    confidence: Confidence


@dataclass(frozen=True, slots=True, kw_only=True)
class CaseResult:
    """The label and the outcome of one case. All of its text is masked and on one line."""

    name: str
    folder: str
    path: str
    faulty: bool
    truth: str | None = None  # the service that is labelled as the cause
    fault: str | None = None
    question: str | None = None
    verdict: Verdict | None = None  # None if there is no report
    suspects: tuple[ScoredSuspect, ...] = ()
    rank: int | None = None  # the true service's position among the suspects, from 1
    kind_right: bool | None = None
    onset_error: float | None = None  # in seconds; positive if the reported onset is late
    degraded: bool = False
    warnings: tuple[str, ...] = ()
    error: str | None = None
    seconds: float | None = None
    usage: Usage = field(default_factory=Usage)

    @property
    def sure(self) -> bool:
        """Whether the first suspect has high confidence."""
        return bool(self.suspects) and self.suspects[0].confidence is Confidence.HIGH

    @property
    def miss(self) -> Miss | None:
        if self.verdict is None:
            return Miss.NO_REPORT
        if self.faulty and self.rank != 1:
            return Miss.WRONG_SERVICE
        if self.verdict is Verdict.INCIDENT:
            return None if self.faulty else Miss.FALSE_ALARM
        if self.faulty:
            return Miss.NO_ALARM
        return None if self.verdict is Verdict.HEALTHY else Miss.NOT_HEALTHY


class Share(NamedTuple):
    hits: int
    of: int


class Spread(NamedTuple):
    median: float
    most: float
    of: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Figures:
    """Accuracy, timing and model use over a set of cases."""

    right: Share
    first: Share  # faults whose true service is the first suspect
    first_three: Share
    detected: Share
    false_alarms: Share
    called_healthy: Share
    right_when_high: Share  # first suspects with high confidence that are right
    says_high: Share  # faults whose first suspect has high confidence
    kind_right: Share
    no_report: Share
    degraded: Share
    onset_error: Spread | None
    seconds: Spread | None
    model_calls: int
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class Scorecard:
    cases: Sequence[CaseResult]
    model: str | None
    when: str
    seconds: float

    @property
    def overall(self) -> Figures:
        return figures_of(self.cases)

    @property
    def folders(self) -> dict[str, Figures]:
        grouped: dict[str, list[CaseResult]] = {}
        for case in self.cases:
            grouped.setdefault(case.folder, []).append(case)
        return {folder: figures_of(cases) for folder, cases in grouped.items()}


def figures_of(cases: Sequence[CaseResult]) -> Figures:
    faults = [case for case in cases if case.faulty]
    healthy = [case for case in cases if not case.faulty]
    return Figures(
        right=_share(case.miss is None for case in cases),
        first=_share(case.rank == 1 for case in faults),
        first_three=_share(case.rank in (1, 2, 3) for case in faults),
        detected=_share(case.verdict is Verdict.INCIDENT for case in faults),
        false_alarms=_share(case.verdict is Verdict.INCIDENT for case in healthy),
        called_healthy=_share(case.verdict is Verdict.HEALTHY for case in healthy),
        right_when_high=_share(case.rank == 1 for case in cases if case.sure),
        says_high=_share(case.sure for case in faults),
        kind_right=_share(case.kind_right for case in cases if case.kind_right is not None),
        no_report=_share(case.verdict is None for case in cases),
        degraded=_share(case.degraded for case in cases),
        onset_error=_spread(case.onset_error for case in cases),
        seconds=_spread(case.seconds for case in cases),
        model_calls=sum(case.usage.model_calls for case in cases),
        prompt_tokens=sum(case.usage.prompt_tokens for case in cases),
        completion_tokens=sum(case.usage.completion_tokens for case in cases),
    )


def _share(trials: Iterable[bool]) -> Share:
    results = list(trials)
    return Share(sum(results), len(results))


def _spread(values: Iterable[float | None]) -> Spread | None:
    sizes = [abs(value) for value in values if value is not None]
    return Spread(median(sizes), max(sizes), len(sizes)) if sizes else None
