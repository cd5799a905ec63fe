"""The report as an incident document. Whatever came from outside is escaped or fenced."""

import re
from collections.abc import Iterable, Iterator

from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Statement
from opsagent.domain.report import DryRun, PastIncident, Report
from opsagent.render import shared
from opsagent.util.text import one_line, printable

# Inline markup; what would open a block; and what GitHub turns into a link or a mention.
_ACTIVE = re.compile(
    r"[\\`*\[\]<>|~&#@$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)]|(?<=^\d\d)[.)]"
)


def escaped(text: str) -> str:
    return _ACTIVE.sub(r"\\\g<0>", one_line(text))


def as_markdown(document: Report | DryRun, outcome: PastIncident | None = None) -> str:
    return _report(document, outcome) if isinstance(document, Report) else _dry_run(document)


def _report(report: Report, outcome: PastIncident | None) -> str:
    title = report.verdict.replace("_", " ").capitalize()
    if report.suspects and report.verdict is Verdict.INCIDENT:
        title += f": {escaped(report.suspects[0].who)}, {report.suspects[0].kind}"
    blocks = [f"# {title}", _cited(shared.conclusion(report)), _bullets(_particulars(report))]
    clock = report.scope.clock
    sections = {
        "Resolution": _bullets(_resolution(outcome)),
        "Impact": _bullets(map(_cited, report.impact)),
        "Timeline": _table(("Time", "What"), [(clock(m.time), _cited(m)) for m in report.timeline]),
        "Suspects": _suspects(report, report.suspects),
        "Elsewhere": _suspects(report, report.elsewhere),
        "Episodes": _bullets(map(_cited, shared.episodes(report))),
        "Evidence": _evidence(report),
        "Scores": "\n".join(map(_score, shared.scored(report))),
        "Inferred from the evidence": _bullets(map(_cited, shared.reasoning(report))),
        "Second opinion": _bullets(map(_cited, shared.second_opinion(report))),
        "The workers' findings": _bullets(
            f"{escaped(note.by or '')}: {_cited(note)}"
            for note in report.notes
            if note.kind != "infers"
        ),
        "Ruled out": _bullets(map(_cited, report.ruled_out)),
        "Actions": _bullets(
            f"[ ] **{action.urgency.capitalize()}:** {_cited(action)}" for action in report.actions
        ),
        "Runbook": "\n\n".join(
            f"{escaped(one.place)}\n\n{_fenced([one.text])}" for one in report.runbooks
        ),
        "Similar incidents": _bullets(
            " ".join([f"**{escaped(one.id)}:** {escaped(one.summary)}", *_resolution(one)])
            for one in report.similar
        ),
        "Not seen": _bullets(
            map(escaped, [*(g.text for g in report.gaps), *shared.unchecked(report)])
        ),
        "Log examples": _fenced(
            f"{f.id}  {f.pattern.example}" for f in report.evidence if f.pattern
        ),
        "Example traces": _fenced(
            f"{fact.id}  {one_line(' '.join(fact.trace_ids))}"
            for fact in shared.example_traces(report.evidence)
        ),
        "Queries": _fenced(
            [f"{fact.id}  {fact.query}" for fact in report.evidence]
            + [f"Alerts  {query}" for query in shared.alert_queries(report)]
        ),
    }
    blocks += [f"## {heading}\n\n{body}" for heading, body in sections.items() if body]
    if links := shared.links(report):  # down here, so that the table can be read as plain text
        blocks.append("\n".join(f"[{id_}]: {link}" for id_, link in links.items()))
    return "\n\n".join(blocks) + "\n"


def _dry_run(run: DryRun) -> str:
    particulars = [
        f"**Question:** {escaped(run.question)}",
        f"**Services:** {escaped(', '.join(run.scope.services) or 'all')}",
        f"**Window:** {escaped(run.scope.describe())}",
        *map(escaped, [*run.repairs, *(gap.text for gap in run.gaps)]),
    ]
    rows = [
        map(escaped, (t.id, t.agent, t.instruction, ", ".join(t.depends_on))) for t in run.tasks
    ]
    plan = (
        _table(("Task", "Agent", "Instruction", "After"), rows) or "The question is out of scope."
    )
    return f"# Plan\n\n{_bullets(particulars)}\n\n{plan}\n"


def _particulars(report: Report) -> Iterator[str]:
    if report.simulated:
        yield f"**{shared.SIMULATED}**"
    if report.degraded:
        yield "**Degraded:** part of the investigation failed; see what was not seen."
    if path := shared.path(report):
        yield f"**Path:** {escaped(path)}"
    if report.id:
        yield f"**Id:** {escaped(report.id)}"
    yield f"**Question:** {escaped(report.question)}"
    yield f"**Window:** {escaped(shared.window(report))}"
    if checked := shared.coverage(report):
        yield f"**Coverage:** {escaped(checked)}"
    yield f"**Investigation:** {escaped(shared.effort(report))}; trace `{report.trace_id}`"


def _resolution(incident: PastIncident | None) -> list[str]:
    return [
        f"**{name.capitalize()}:** {escaped(text)}" for name, text in shared.resolution(incident)
    ]


def _suspects(report: Report, suspects: tuple[Suspect, ...]) -> str:
    rows = [
        (
            escaped(shared.describe(suspect)),
            *(report.scope.clock(t) if t else "" for t in (suspect.onset, suspect.ended)),
            shared.citation(suspect.evidence),
        )
        for suspect in suspects
    ]
    return _table(("Suspect", "From", "Until", "Evidence"), rows)


def _score(suspect: Suspect) -> str:
    steps = (f"\n  - {_cited(step)}" for step in shared.score_steps(suspect))
    return f"- {escaped(suspect.who)}: {suspect.score:.2f}{''.join(steps)}"


def _evidence(report: Report) -> str:
    links = shared.links(report)
    rows = [
        (
            f"[{fact.id}]" if fact.id in links else fact.id,
            escaped(fact.who),
            f"**{shared.state(fact)}**" if fact.abnormal else shared.state(fact),
            escaped(fact.statement),
            f"`{line}`" if (line := shared.sparkline(fact.curve, 16)) else "",
        )
        for fact in report.evidence
    ]
    return _table(("Id", "Service", "State", "Measured", "Baseline and window"), rows)


def _cited(statement: Statement) -> str:
    backing = f" ({shared.backing(statement)})" if statement.evidence else ""
    return escaped(statement.text) + backing


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _table(headings: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    if not (body := list(rows)):
        return ""
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *body])


def _fenced(lines: Iterable[str]) -> str:
    if not (text := printable("\n".join(lines))):
        return ""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
