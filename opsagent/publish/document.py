"""The incident document, free of markup, and how it is shortened. Its text is untrusted."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple
from urllib.parse import quote

from opsagent.domain.diagnosis import Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import Action, PastIncident, Report
from opsagent.render import shared
from opsagent.util.text import one_line
from opsagent.util.units import listed

_BY_MODEL = "written by a model"

# A link and its line must fit in one section of a Slack message.
_MAX_URL_LENGTH = 2000
_MAX_NOTE_LENGTH = 60


class _SizeLimits(NamedTuple):
    lines: int  # per section
    characters: int  # per line
    links: int  # in all sections together


# The last one fits every destination, even if each character takes six to escape.
_SIZE_LIMITS = [
    _SizeLimits(20, 4000, 20),
    _SizeLimits(12, 1000, 12),
    _SizeLimits(8, 400, 8),
    _SizeLimits(6, 400, 4),
    _SizeLimits(6, 300, 2),
    _SizeLimits(4, 200, 1),
    _SizeLimits(3, 120, 0),
    _SizeLimits(1, 80, 0),
]


@dataclass(frozen=True, slots=True)
class DocumentLink:
    text: str
    url: str


@dataclass(frozen=True, slots=True)
class DocumentLine:
    text: str = ""
    label: str = ""  # in bold, before the text
    note: str = ""  # in brackets after the text, and kept when the text is cut
    link: DocumentLink | None = None

    @property
    def text_with_note(self) -> str:
        return f"{self.text} ({self.note})" if self.note else self.text


@dataclass(frozen=True, slots=True)
class Document:
    title: str
    opening: list[DocumentLine]  # paragraphs
    sections: dict[str, list[DocumentLine]]  # lists, by heading
    closing: list[DocumentLine]


def build_document(report: Report, outcome: PastIncident | None, page: str | None) -> Document:
    clock = report.scope.clock
    sections = {
        "Resolution": [
            DocumentLine(text, name.capitalize()) for name, text in shared.resolution(outcome)
        ],
        "Cause" if report.verdict is Verdict.INCIDENT else "Suspects": list(_cause_lines(report)),
        "Impact": [_statement_line(statement) for statement in report.impact],
        "Key evidence": [_fact_line(fact) for fact in _key_evidence(report)],
        "Timeline": [_statement_line(moment, clock(moment.time)) for moment in report.timeline],
        "Actions": [_action_line(action) for action in report.actions],
        "Not seen": [
            DocumentLine(gap.text) for gap in sorted(report.gaps, key=lambda g: not g.degrades)
        ],
    }
    closing = [
        DocumentLine(report.question, "Question"),
        DocumentLine(shared.window(report), "Window"),
        DocumentLine(" · ".join(filter(None, [report.id, f"trace {report.trace_id}"])), "Run"),
    ]
    filled = {heading: lines for heading, lines in sections.items() if lines}
    return Document(title_of(report), list(_opening_lines(report, page)), filled, closing)


def title_of(report: Report) -> str:
    title = report.verdict.replace("_", " ").capitalize()
    alert_names = list(dict.fromkeys(alert.name for alert in report.alerts if not alert.query))
    if alert_names and report.has_data and not (report.suspects or report.degraded):
        # To someone who was just paged, "Healthy" would read as an all-clear.
        title = f"No cause found: {listed(alert_names, 2)}"
        title += f" on {', '.join(report.scope.services)}" * bool(report.scope.services)
    elif report.suspects and report.verdict is Verdict.INCIDENT:
        title += f": {report.suspects[0].who}, {report.suspects[0].kind}"
    elif report.scope.services:
        title += f": {', '.join(report.scope.services)}"
    return "[Simulated] " * report.simulated + title


def as_plain_text(document: Document) -> str:
    def plain(line: DocumentLine) -> str:
        link = f"[{line.link.text}]" if line.link else ""
        return " ".join(filter(None, [line.label and f"{line.label}:", line.text_with_note, link]))

    rows = [document.title, *map(plain, document.opening)]
    for heading, lines in document.sections.items():
        rows += [heading, *(f"  - {plain(line)}" for line in lines)]
    return "\n".join([*rows, *map(plain, document.closing)])


def shorter_versions(document: Document, max_lines: int = 20) -> Iterator[Document]:
    """Yield shorter and shorter versions, with printable lines and links safe in any markup."""
    for limits in _SIZE_LIMITS:
        yield _shorten(document, limits._replace(lines=min(limits.lines, max_lines)))


def utf16_length(text: str) -> int:
    """Return the length as Java and JavaScript count it: an emoji is two."""
    return len(text.encode("utf-16-le")) // 2


def _opening_lines(report: Report, page: str | None) -> Iterator[DocumentLine]:
    yield _statement_line(shared.conclusion(report))
    if report.simulated:
        yield DocumentLine(shared.SIMULATED)
    if report.degraded:
        yield DocumentLine("part of the investigation failed; see what was not seen.", "Degraded")
    if page:
        yield DocumentLine(link=DocumentLink("Open the full report", page))


def _cause_lines(report: Report) -> Iterator[DocumentLine]:
    for rank, suspect in enumerate([*report.suspects[:1], *shared.other_suspects(report)]):
        since = f" · from {report.scope.clock(suspect.onset)}" if suspect.onset else ""
        until = f" until {report.scope.clock(suspect.ended)}" if suspect.ended else ""
        text, cited = (
            shared.describe_suspect(suspect) + since + until,
            shared.citation(suspect.evidence),
        )
        yield DocumentLine(text, "Also suspected" if rank else "", cited)
    if path := shared.path(report):
        yield DocumentLine(path, "Path")
    for hypothesis in shared.open_hypotheses(report):
        yield _statement_line(hypothesis, "Hypothesis")
    for opinion in shared.second_opinion(report):
        yield _statement_line(opinion, "Second opinion")
    for suspect in report.elsewhere:
        yield DocumentLine(
            shared.describe_suspect(suspect), "Elsewhere", shared.citation(suspect.evidence)
        )


def _key_evidence(report: Report) -> list[Evidence]:
    """Return the chain of evidence, with changes moved up so that the trigger is not cut."""
    facts = shared.key_evidence(report)
    return [*facts[:1], *sorted(facts[1:], key=lambda fact: not fact.change)]


def _fact_line(fact: Evidence) -> DocumentLine:
    note = f"its query was {_BY_MODEL}" if fact.model_written else ""
    link = DocumentLink("Grafana", fact.link) if fact.link else None
    return DocumentLine(f"{fact.who}: {fact.statement}", fact.id, note, link)


def _action_line(action: Action) -> DocumentLine:
    line, link = _statement_line(action, action.urgency.capitalize()), shared.safe_link(action.link)
    return replace(line, link=DocumentLink("Open", link)) if link else line


def _statement_line(statement: Statement, label: str = "") -> DocumentLine:
    notes = [statement.by and _BY_MODEL, shared.citation(statement.evidence)]
    return DocumentLine(statement.text, label, "; ".join(filter(None, notes)))


def _shorten(document: Document, limits: _SizeLimits) -> Document:
    """Cut the document to `limits`. Every section stays, and says how many lines it lost."""
    links = count()

    def cut(line: DocumentLine, may_link: bool = True) -> DocumentLine:
        text, note = one_line(line.text, limits.characters), one_line(line.note, _MAX_NOTE_LENGTH)
        link = _safe_link(line.link) if may_link else None
        return DocumentLine(text, one_line(line.label), note, link)

    def shortened(lines: list[DocumentLine]) -> list[DocumentLine]:
        kept = [
            cut(line, bool(line.link) and next(links) < limits.links)
            for line in lines[: limits.lines]
        ]
        omitted = len(lines) - len(kept)
        return (
            [*kept, DocumentLine(f"and {omitted:,} more in the full report")] if omitted else kept
        )

    return Document(
        one_line(document.title),
        [line for line in map(cut, document.opening) if line.text_with_note or line.link],
        {heading: shortened(lines) for heading, lines in document.sections.items()},
        list(map(cut, document.closing)),
    )


def _safe_link(link: DocumentLink | None) -> DocumentLink | None:
    if not (link and re.match(r"https?://", link.url, re.IGNORECASE)):
        return None
    # The brackets of an IPv6 host are the only ones that must stay as they are.
    origin = re.match(r"\w+://\[[0-9A-Fa-f:.]+\]|", link.url)
    start = origin.end() if origin else 0
    url = link.url[:start] + quote(link.url[start:], safe="%/:?#&=+,;@", errors="replace")
    fits = len(url.replace("&", "&amp;")) <= _MAX_URL_LENGTH
    return DocumentLink(link.text, url) if fits else None
