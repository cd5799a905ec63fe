"""What the investigator remembers: its last report."""

from collections.abc import Iterable

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.focus import CurrentSubject
from opsagent.conversation.turn import Turn
from opsagent.domain.answer import Citation
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.model import Model
from opsagent.domain.report import Report
from opsagent.render import shared


class LastReport(Model):
    report: Report
    rolling: bool = False  # it was about the present, which has moved on by the next question

    @property
    def subject(self) -> CurrentSubject:
        report, scope = self.report, self.report.scope
        first = report.suspects[0] if report.suspects else None
        return CurrentSubject(
            services=(first.who,) if first else scope.services,
            start=scope.start,
            end=scope.end,
            kind=first.kind if first else None,
            incident=report.id,
        )

    def names(self, turn: Turn) -> ServiceNames:
        """Of the report alone, so that no server is asked."""
        report = self.report
        plain = {one.who: one.service for one in report.evidence}
        plain |= {one.who: one.service for one in report.suspects}
        return ServiceNames({*plain, *report.scope.services}, turn.bench.settings.aliases, plain)


class InvestigatorMemory(Model):
    case: LastReport | None = None
    unclear: str | None = None  # the question that it has just asked back about


def citing(facts: Iterable[Evidence]) -> tuple[Citation, ...]:
    return tuple(
        Citation(kind="evidence", text=f"{f.id} {f.who}: {f.statement}", id=f.id, query=f.query)
        for f in facts
    )


def backed(statement: Statement) -> str:
    return statement.text + (f" [{shared.backing(statement)}]" if statement.evidence else "")
