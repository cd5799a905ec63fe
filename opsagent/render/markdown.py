"""Formats a report as a Markdown incident document. All outside text is escaped or fenced."""

import re
from collections.abc import Iterable, Iterator

from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Statement
from opsagent.domain.report import Action, DryRun, PastIncident, Report
from opsagent.render import shared
from opsagent.render.language import in_its_language, say
from opsagent.util.text import one_line, printable

# Inline markup; what would open a block; and what GitHub turns into a link or a mention.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|~&#@$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)]|(?<=^\d\d)[.)]"
)


def as_markdown(document: Report | DryRun, outcome: PastIncident | None = None) -> str:
    if isinstance(document, DryRun):
        return _dry_run(document)
    with in_its_language(document) as report:
        return _report(report, outcome)


def _report(report: Report, outcome: PastIncident | None) -> str:
    title = say(report.verdict.replace("_", " ")).capitalize()
    if report.suspects and report.verdict is Verdict.INCIDENT:
        title += f": {_escape(report.suspects[0].who)}, {say(report.suspects[0].kind)}"
    blocks = [f"# {title}", _cited(shared.conclusion(report)), _bullets(_overview(report))]
    clock = report.scope.clock
    sections = {
        "The model's hypotheses": _bullets(map(_cited, shared.open_hypotheses(report))),
        "Resolution": _bullets(_resolution(outcome)),
        "Impact": _bullets(map(_cited, report.impact)),
        "Timeline": _table(
            ("Time", "What"), [(clock(moment.time), _cited(moment)) for moment in report.timeline]
        ),
        "Suspects": _suspects(report, report.suspects),
        "Elsewhere": _suspects(report, report.elsewhere),
        "Episodes": _bullets(map(_cited, shared.episodes(report))),
        "Evidence": _evidence(report),
        "Scores": "\n".join(map(_score, shared.scored_suspects(report))),
        "Inferred from the evidence": _bullets(map(_cited, shared.reasoning(report))),
        "Second opinion": _bullets(map(_cited, shared.second_opinion(report))),
        "The workers' findings": _bullets(
            f"{_escape(note.by or '')}: {_cited(note)}"
            for note in report.notes
            if note.kind != "infers"
        ),
        "Ruled out": _bullets(map(_cited, report.ruled_out)),
        "Actions": _bullets(
            f"[ ] **{say(action.urgency).capitalize()}:** {_action(action)}"
            for action in report.actions
        ),
        "Runbook": "\n\n".join(
            f"{_escape(runbook.place)}\n\n{_fenced([runbook.text])}" for runbook in report.runbooks
        ),
        "Similar incidents": _bullets(
            " ".join(
                [f"**{_escape(incident.id)}:** {_escape(incident.summary)}", *_resolution(incident)]
            )
            for incident in report.similar
        ),
        "Not seen": _bullets(
            map(_escape, [*(gap.text for gap in report.gaps), *shared.unchecked_reasons(report)])
        ),
        "Log examples": _fenced(
            f"{fact.id}  {fact.pattern.example}" for fact in report.evidence if fact.pattern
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
    blocks += [f"## {say(heading)}\n\n{body}" for heading, body in sections.items() if body]
    if links := shared.links(report):  # at the end, so that the table stays readable as text
        blocks.append("\n".join(f"[{id_}]: {link}" for id_, link in links.items()))
    return "\n\n".join(blocks) + "\n"


def _dry_run(run: DryRun) -> str:
    overview = [
        f"**Question:** {_escape(run.question)}",
        f"**Services:** {_escape(', '.join(run.scope.services) or 'all')}",
        f"**Window:** {_escape(run.scope.describe())}",
        *filter(None, [shared.later_tasks(run)]),
        *map(_escape, [*run.repairs, *(gap.text for gap in run.gaps)]),
    ]
    rows = [
        map(_escape, (task.id, task.agent, task.instruction, ", ".join(task.depends_on)))
        for task in run.tasks
    ]
    plan = (
        _table(("Task", "Agent", "Instruction", "After"), rows) or "The question is out of scope."
    )
    return f"# Plan\n\n{_bullets(overview)}\n\n{plan}\n"


def _overview(report: Report) -> Iterator[str]:
    if report.simulated:
        yield f"**{say(shared.SIMULATED)}**"
    failed = say("part of the investigation failed; see what was not seen.")
    fields = {
        "Degraded": failed if report.degraded else "",
        "Path": _escape(shared.path(report)),
        "Id": _escape(report.id or ""),
        "Question": _escape(report.question),
        "Window": _escape(shared.window(report)),
        "Coverage": _escape(shared.coverage_summary(report)),
        "Investigation": f"{_escape(shared.usage_summary(report))}; trace `{report.trace_id}`",
    }
    yield from (f"**{say(name)}:** {text}" for name, text in fields.items() if text)


def _resolution(incident: PastIncident | None) -> list[str]:
    return [
        f"**{say(name).capitalize()}:** {_escape(text)}"
        for name, text in shared.resolution(incident)
    ]


def _suspects(report: Report, suspects: tuple[Suspect, ...]) -> str:
    rows = [
        (
            _escape(shared.describe_suspect(suspect)),
            *(report.scope.clock(time) if time else "" for time in (suspect.onset, suspect.ended)),
            shared.citation(suspect.evidence),
        )
        for suspect in suspects
    ]
    return _table(("Suspect", "From", "Until", "Evidence"), rows)


def _score(suspect: Suspect) -> str:
    steps = (f"\n  - {_cited(step)}" for step in shared.score_steps(suspect))
    return f"- {_escape(suspect.who)}: {suspect.score:.2f}{''.join(steps)}"


def _evidence(report: Report) -> str:
    links = shared.links(report)
    rows = [
        (
            f"[{fact.id}]" if fact.id in links else fact.id,
            _escape(fact.who),
            f"**{say(shared.state(fact))}**" if fact.abnormal else say(shared.state(fact)),
            _escape(fact.statement),
            f"`{line}`" if (line := shared.sparkline(fact.curve, 16)) else "",
        )
        for fact in report.evidence
    ]
    return _table(("Id", "Service", "State", "Measured", "Baseline and window"), rows)


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _cited(statement: Statement) -> str:
    backing = f" ({shared.statement_citation(statement)})" if statement.evidence else ""
    return _escape(statement.text) + backing


def _action(action: Action) -> str:
    if not (action.link and (link := shared.safe_link(action.link))):
        return _cited(action)
    return f"{_escape(action.text.removesuffix(action.link))} <{link}>"


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _table(headings: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    if not (body := list(rows)):
        return ""
    headings = tuple(map(say, headings))
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *body])


def _fenced(lines: Iterable[str]) -> str:
    if not (text := printable("\n".join(lines))):
        return ""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
