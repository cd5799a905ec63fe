"""The incident document in no one's markup. All its text is to be taken as hostile."""

from collections.abc import Iterator
from dataclasses import dataclass

from opsagent.domain.diagnosis import Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.knowledge import PastIncident
from opsagent.domain.report import Report
from opsagent.domain.units import listed
from opsagent.render import shared

BY_MODEL = "written by a model"


@dataclass(frozen=True, slots=True)
class Link:
    text: str
    url: str


@dataclass(frozen=True, slots=True)
class Line:
    text: str = ""
    label: str = ""  # in bold, before the text
    note: str = ""  # in brackets after it, however much of the text is cut
    link: Link | None = None

    @property
    def noted(self) -> str:
        return f"{self.text} ({self.note})" if self.note else self.text


@dataclass(frozen=True, slots=True)
class Document:
    title: str
    opening: list[Line]  # paragraphs
    sections: dict[str, list[Line]]  # lists, by heading
    closing: list[Line]


def document_of(report: Report, outcome: PastIncident | None, page: str | None) -> Document:
    clock = report.scope.clock
    sections = {
        "Resolution": [Line(text, name.capitalize()) for name, text in shared.resolution(outcome)],
        "Cause" if report.verdict is Verdict.INCIDENT else "Suspects": list(_causes(report)),
        "Impact": [_cited(one) for one in report.impact],
        "Key evidence": [_measured(fact) for fact in _key_evidence(report)],
        "Timeline": [_cited(moment, clock(moment.time)) for moment in report.timeline],
        "Actions": [_cited(action, action.urgency.capitalize()) for action in report.actions],
        "Not seen": [Line(gap.text) for gap in sorted(report.gaps, key=lambda g: not g.degrades)],
    }
    closing = [Line(report.question, "Question"), Line(shared.window(report), "Window")]
    closing.append(Line(" · ".join(filter(None, [report.id, f"trace {report.trace_id}"])), "Run"))
    filled = {heading: lines for heading, lines in sections.items() if lines}
    return Document(title_of(report), list(_opening(report, page)), filled, closing)


def title_of(report: Report) -> str:
    title = report.verdict.replace("_", " ").capitalize()
    handed_in = list(dict.fromkeys(one.name for one in report.alerts if not one.query))
    if handed_in and report.has_data and not (report.suspects or report.degraded):
        # Beside a page, "Healthy" would read as an all-clear.
        title = f"No cause found: {listed(handed_in, 2)}"
        title += f" on {', '.join(report.scope.services)}" * bool(report.scope.services)
    elif report.suspects and report.verdict is Verdict.INCIDENT:
        title += f": {report.suspects[0].who}, {report.suspects[0].kind}"
    elif report.scope.services:
        title += f": {', '.join(report.scope.services)}"
    return "[Simulated] " * report.simulated + title


def as_plain_text(document: Document) -> str:
    def plain(line: Line) -> str:
        link = f"[{line.link.text}]" if line.link else ""
        return " ".join(filter(None, [line.label and f"{line.label}:", line.noted, link]))

    rows = [document.title, *map(plain, document.opening)]
    for heading, lines in document.sections.items():
        rows += [heading, *(f"  - {plain(line)}" for line in lines)]
    return "\n".join([*rows, *map(plain, document.closing)])


def _opening(report: Report, page: str | None) -> Iterator[Line]:
    yield _cited(shared.conclusion(report))
    if report.simulated:
        yield Line(shared.SIMULATED)
    if report.degraded:
        yield Line("part of the investigation failed; see what was not seen.", "Degraded")
    if page:
        yield Line(link=Link("Open the full report", page))


def _causes(report: Report) -> Iterator[Line]:
    for rank, suspect in enumerate([*report.suspects[:1], *shared.rivals(report)]):
        since = f" · from {report.scope.clock(suspect.onset)}" if suspect.onset else ""
        until = f" until {report.scope.clock(suspect.ended)}" if suspect.ended else ""
        text, cited = shared.describe(suspect) + since + until, shared.citation(suspect.evidence)
        yield Line(text, "Also suspected" if rank else "", cited)
    if path := shared.path(report):
        yield Line(path, "Path")
    for opinion in shared.second_opinion(report):
        yield _cited(opinion, "Second opinion")
    for suspect in report.elsewhere:
        yield Line(shared.describe(suspect), "Elsewhere", shared.citation(suspect.evidence))


def _key_evidence(report: Report) -> list[Evidence]:
    """The trigger comes last in the chain, where it would be the first to be cut."""
    facts = shared.chain(report)
    return [*facts[:1], *sorted(facts[1:], key=lambda fact: not fact.change)]


def _measured(fact: Evidence) -> Line:
    note = f"its query was {BY_MODEL}" if fact.model_written else ""
    link = Link("Grafana", fact.link) if fact.link else None
    return Line(f"{fact.who}: {fact.statement}", fact.id, note, link)


def _cited(statement: Statement, label: str = "") -> Line:
    notes = [statement.by and BY_MODEL, shared.citation(statement.evidence)]
    return Line(statement.text, label, "; ".join(filter(None, notes)))
