"""What is listed, compared and searched of one investigation, without opening its report."""

import re
from typing import NamedTuple

from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.report import PastIncident, Report

LOG_SIGN = "log "
_ID = re.compile(r"(?:INC-?)?(\d{8})-(\d{1,9})", re.IGNORECASE | re.ASCII)
_MAX_SIGNS = 20


class HistoryEntry(NamedTuple):
    """Named as the columns are. Verdict and kind are text, which a later release may add to."""

    id: str
    context: str  # empty for none
    asked: float
    began: float
    ended: float
    verdict: str
    service: str | None
    kind: str | None
    question: str
    summary: str
    services: str  # one a line: those that were blamed, hurt or asked about
    signs: str  # one a line: the signals that moved at the first suspect, and its log templates
    cause: str | None = None
    fix: str | None = None
    resolved: float | None = None

    @classmethod
    def of(cls, report: Report, context: str, asked: float) -> "HistoryEntry":
        scope, first = report.scope, next(iter(report.suspects), None)
        facts = [f for f in report.evidence if first and f.id in first.evidence and f.abnormal]
        signs = [LOG_SIGN + f.pattern.template if f.pattern else f.signal.value for f in facts]
        named = [first.who, first.service, *first.affects] if first else []
        return cls(
            id=report.id or "",
            context=context,
            asked=asked,
            began=report.onset or scope.start,
            ended=(first and first.ended) or scope.end,
            verdict=report.verdict.value,
            service=first.who if first else None,
            kind=first.kind.value if first else None,
            question=report.question,
            summary=report.summary,
            services=_lines([*named, *scope.services]),
            signs=_lines(signs[:_MAX_SIGNS]),
        )

    def concerns(self, service: str) -> bool:
        return service.casefold() in self.services.casefold().split("\n")

    def with_logs(self) -> PastIncident:
        signs = self.signs.split("\n")
        logs = tuple(one.removeprefix(LOG_SIGN) for one in signs if one.startswith(LOG_SIGN))
        return self.as_past().model_copy(update={"logs": logs})

    def as_past(self) -> PastIncident:
        return PastIncident(
            id=self.id,
            time=self.began,
            verdict=next((one for one in Verdict if one == self.verdict), Verdict.INCONCLUSIVE),
            service=self.service,
            kind=next((k for k in Kind if k == self.kind), Kind.UNKNOWN) if self.kind else None,
            summary=self.summary,
            cause=self.cause,
            fix=self.fix,
        )


def _lines(texts: list[str]) -> str:
    return "\n".join(dict.fromkeys(" ".join(text.split()) for text in texts))


def incident_id(day: str, number: int, simulated: bool = False) -> str:
    """A simulated report's id is never that of a real one, which a command could act on."""
    return f"{'DEMO' if simulated else 'INC'}-{day}-{number:02}"


def read_id(text: str) -> str | None:
    """In any case, and with or without the prefix and the leading zero."""
    found = _ID.fullmatch(text.strip())
    return incident_id(found[1], int(found[2])) if found else None
