"""The content that all formats of a report share, and reports and answers as JSON."""

import re
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import quote
from zoneinfo import ZoneInfo

from opsagent.domain.answer import Answer
from opsagent.domain.diagnosis import Episode, Rule, Standing, Suspect, Verdict, meaning_of_rule
from opsagent.domain.evidence import Curve, Evidence, Statement
from opsagent.domain.report import DryRun, PastIncident, Report
from opsagent.domain.signals import DETAILS, VITAL_SIGNS, Signal, Subtype
from opsagent.render.language import language, say, say_count, say_list
from opsagent.util.text import MASK
from opsagent.util.units import duration

# No @ may come before the path, so the URL cannot hold a user or a password.
_WEB_URL = re.compile(r"((?ai:https?)://(?:[\w.%-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]+)?)([/?#]\S*)?")
# None of these can end a link in Markdown, HTML, Slack or a terminal.
_SAFE_URL_CHARACTERS = "%/?#&=:,+@"

SIMULATED = "Simulated data: this is the built-in demo shop."
_BARS = "▁▂▃▄▅▆▇"  # a full block would run into the row above


def as_json(document: Report | DryRun) -> str:
    """Return a report or a dry run as JSON, with times in the zone of its scope."""
    return document.model_dump_json(indent=2, context={"zone": document.scope.zone}) + "\n"


def answer_json(answer: Answer, indent: int | None) -> str:
    return answer.model_dump_json(indent=indent, context={"zone": ZoneInfo(answer.timezone)}) + "\n"


def safe_link(link: str | None) -> str | None:
    """Return an HTTP(S) link in plain ASCII, or None if it is anything else, masked or cut."""
    # A plugin or a stored report can hold any text as a link.
    if not (link and link.isprintable() and (match := _WEB_URL.fullmatch(link))):
        return None
    if MASK.removesuffix("]") in link or link.endswith("…"):
        return None
    return quote(match[1], safe=":/[]%") + quote(match[2] or "", safe=_SAFE_URL_CHARACTERS)


def sparkline(curve: Curve | None, width: int) -> str:
    """Draw a curve from zero and with headroom, so that a steady series looks steady."""
    if not curve or not (known := [value for value in curve.values if value is not None]):
        return ""
    count = len(curve.values)
    cells = []
    for cell in range(width):
        first = cell * count // width
        values = curve.values[first : max(first + 1, (cell + 1) * count // width)]
        cells.append(max((value for value in values if value is not None), default=None))
    top = max(max(known), 3 * min(known)) or 1
    return "".join(" " if v is None else _BARS[max(0, round(v / top * 6))] for v in cells)


def citation(ids: Sequence[str]) -> str:
    """Format fact ids compactly, such as 'E1, E4–E7'."""
    runs: list[list[int]] = []
    for number in sorted({int(id_[1:]) for id_ in ids}):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(
        f"E{run[0]}–E{run[-1]}" if len(run) > 2 else ", ".join(f"E{n}" for n in run) for run in runs
    )


def describe_suspect(suspect: Suspect) -> str:
    labels = ", ".join(f"{key} {value}" for key, value in suspect.labels.items())
    name = f"{suspect.service} ({labels})" if labels else suspect.service
    parts = [name, say(suspect.kind), say(f"{suspect.confidence} confidence")]
    parts += [say("the model's find")] * bool(suspect.by)
    return " · ".join(parts if suspect.measured else [*parts, say("not measured")])


def path(report: Report) -> str:
    return " → ".join(report.suspects[0].path) if report.suspects else ""


def other_suspects(report: Report) -> list[Suspect]:
    """Return the suspects after the first, except the services that it affects."""
    return [other for other in report.suspects[1:] if other.who not in report.suspects[0].affects]


def key_evidence(report: Report) -> list[Evidence]:
    """Return the facts that the verdict rests on, the most important first."""
    if not report.suspects:
        asked = [fact for fact in report.evidence if fact.service in report.scope.services]
        vital = [fact for fact in report.evidence if fact.signal in VITAL_SIGNS]
        usual = asked or sorted(vital, key=lambda fact: fact.signal is not Signal.LATENCY)
        usual = [*(f for f in report.evidence if f.subtype is Subtype.ASKED_FIGURE), *usual]
        usual = list({fact.id: fact for fact in usual}.values())
        return [f for f in usual if not (f.abnormal or f.model_written or _is_no_change_fact(f))]
    by_id = {fact.id: fact for fact in report.evidence}
    leads = [
        report.suspects[0],
        *(other_suspects(report) if report.verdict is Verdict.INCONCLUSIVE else ()),
    ]
    facts = [by_id[id_] for suspect in leads for id_ in suspect.evidence]
    # Put the first fact of each signal before any second one, which adds less.
    firsts = {(fact.who, fact.signal, fact.unit): fact.id for fact in reversed(facts)}.values()
    facts.sort(key=lambda fact: fact.id not in firsts)
    details = (f for f in report.evidence if f.subtype in DETAILS and f.abnormal and not f.tool)
    facts[2:2] = (fact for fact in details if fact not in facts)
    # Triggers go last, because the timeline already shows them.
    triggers = (by_id[lead.trigger] for lead in leads if lead.trigger)
    return list({fact.id: fact for fact in (*facts, *triggers)}.values())


def state(fact: Evidence) -> str:
    """Return the word for a fact's state, such as 'abnormal' or 'excused'."""
    if fact.change:
        return "trigger" if fact.abnormal else "change"
    return "abnormal" if fact.abnormal else "excused" if fact.routine else "normal"


def example_traces(facts: Sequence[Evidence]) -> list[Evidence]:
    return [fact for fact in facts if fact.trace_ids]


def alert_queries(report: Report) -> list[str]:
    return list(dict.fromkeys(alert.query for alert in report.alerts if alert.query))


def links(report: Report) -> dict[str, str]:
    """Return the links that are safe to show, by fact id."""
    return {fact.id: link for fact in report.evidence if (link := safe_link(fact.link))}


def minor_changes(report: Report) -> list[Evidence]:
    """Return the facts that moved, but too little to make their service a suspect."""
    named = {name for suspect in report.elsewhere for name in (suspect.who, *suspect.affects)}
    changed = [
        fact
        for fact in report.evidence
        if fact.abnormal or fact.excuse == Rule.CHRONIC
        if not fact.model_written and fact.who not in named
    ]
    changed = [fact for fact in changed if not fact.change]
    return [] if report.suspects else sorted(changed, key=lambda fact: -fact.strength)


def resolution(incident: PastIncident | None) -> list[tuple[str, str]]:
    """Return the recorded cause and fix as (name, text) pairs."""
    parts = (("cause", incident.cause), ("fix", incident.fix)) if incident else ()
    return [(name, text) for name, text in parts if text]


def window(report: Report) -> str:
    """Describe the window and its baseline."""
    scope = report.scope
    when = scope.describe()
    if language() != "en":  # figures need no names of days and months
        start, end = (datetime.fromtimestamp(t, scope.zone) for t in (scope.start, scope.end))
        day = "" if start.date() == end.date() else f"{end:%Y-%m-%d} "
        when = f"{start:%Y-%m-%d %H:%M}–{day}{end:%H:%M} ({scope.timezone})"
    if scope.baseline_start >= scope.start:
        return say("{when}, against what precedes each change", when=when)
    since = scope.clock(scope.baseline_start)
    return say("{when}, against a baseline from {since}", when=when, since=since)


def coverage_summary(report: Report) -> str:
    """Say in one line what was checked, and for how many of the services."""
    if not (rows := report.coverage):
        return ""
    areas = dict.fromkeys(area for row in rows for area in (*row.checked, *row.unchecked))
    counts = {say(area): sum(area in row.checked for row in rows) for area in areas}
    checked = [area if n == len(rows) else f"{area} ({n})" for area, n in counts.items() if n]
    services = rows[0].service if len(rows) == 1 else say_count(len(rows), "service")
    missing = [area for area, count in counts.items() if not count]
    text = say("Checked {what} of {whom}", what=say_list(checked) or say("nothing"), whom=services)
    others = say(" or ").join(filter(None, [", ".join(missing[:-1]), *missing[-1:]]))
    return say("{text}; not {others}", text=text, others=others) if missing and checked else text


def unchecked_reasons(report: Report) -> list[str]:
    """Return a sentence for each reason why something was not checked."""
    by_reason: dict[tuple[str, str], list[str]] = {}
    for row in report.coverage:
        for area, reason in row.unchecked.items():
            by_reason.setdefault((area, reason), []).append(row.service)
    return [
        say(
            "Did not check the {area} of {whom}. {why}",
            area=say(area),
            whom=say_list(services),
            why=reason,
        )
        for (area, reason), services in by_reason.items()
    ]


def scored_suspects(report: Report) -> list[Suspect]:
    return [s for s in (*report.suspects, *report.elsewhere) if s.score is not None]


def score_steps(suspect: Suspect) -> list[Statement]:
    """Explain a suspect's score: its severity, and then each rule's factor."""
    steps = [Statement(text=f"{suspect.severity or 0:.2f} {say('severity of its evidence')}")]
    return steps + [
        Statement(
            text=f"× {adjustment.factor:.2f} {adjustment.rule}: {meaning_of_rule(adjustment.rule)}",
            evidence=adjustment.evidence,
        )
        for adjustment in suspect.adjustments
    ]


def episodes(report: Report) -> list[Statement]:
    """Describe each episode, or none if the suspects already cover them all."""
    shown = [(suspect.who, suspect.onset) for suspect in (*report.suspects[:1], *report.elsewhere)]
    if all((episode.service, episode.onset) in shown for episode in report.episodes):
        return []
    return [Statement(text=_episode_text(e, report), evidence=e.evidence) for e in report.episodes]


def usage_summary(report: Report) -> str:
    """Summarise the run's queries, time and use of the model."""
    usage = report.usage
    queries = say_count(usage.queries, "query", "queries")
    text = say("{queries} in {seconds:.1f} s", queries=queries, seconds=usage.seconds)
    if not (model := report.model):
        return text
    tokens = say_count(usage.prompt_tokens + usage.completion_tokens, "token")
    calls = say_count(usage.model_calls, "call")
    parts = [
        text,
        say("{calls} to {model}, {tokens}", calls=calls, model=model.name, tokens=tokens),
    ]
    counts = {
        ("sentence", "sentences"): model.dropped_sentences,
        ("action", "actions"): model.dropped_actions,
        ("hypothesis", "hypotheses"): model.dropped_hypotheses,
        ("tool call", "tool calls"): model.dropped_tool_calls,
    }
    if dropped := [say_count(count, *noun) for noun, count in counts.items() if count]:
        parts.append(say("{what} of it left out", what=say_list(dropped)))
    if model.skills:
        parts.append(say("skills: {names}", names=", ".join(model.skills)))
    return " · ".join(parts)


def conclusion(report: Report) -> Statement:
    """Return the model's conclusion if there is one, or else the summary."""
    return (report.model and report.model.conclusion) or Statement(text=report.summary)


def reasoning(report: Report) -> list[Statement]:
    """Return the inferences of the rules, then those of the agents' models."""
    return [*report.inferences, *(note for note in report.notes if note.kind == "infers")]


def second_opinion(report: Report) -> list[Statement]:
    return [opinion] if report.model and (opinion := report.model.second_opinion) else []


def open_hypotheses(report: Report) -> list[Statement]:
    """Describe the model's hypotheses that did not take the lead, and what would settle each."""
    return [
        Statement(
            text=say(
                "{who} · {kind} · {standing}: {why}. To settle it: {how}",
                who=claim.service,
                kind=say(claim.kind),
                standing=say(claim.standing),
                why=say(claim.reason),
                how=claim.settle or say("ask again with --service {who}.", who=claim.service),
            ),
            evidence=claim.evidence,
            by="summary",
        )
        for claim in (report.model.hypotheses if report.model else ())
        if claim.standing is not Standing.LEADS
    ]


def later_tasks(run: DryRun) -> str:
    """Say what a model may add to the plan, or "" if nothing."""
    text = f"After the sweeps, the model may add up to {run.follow_ups} tasks for these agents."
    return text if run.follow_ups else ""


def statement_citation(statement: Statement) -> str:
    """Format a statement's citation, such as 'E1, E2', marked if a model wrote it."""
    return (say("model: ") if statement.by else "") + citation(statement.evidence)


def model_written(report: Report) -> list[Evidence]:
    return [fact for fact in report.evidence if fact.model_written]


def _is_no_change_fact(fact: Evidence) -> bool:
    return fact.signal is Signal.CHANGE and not fact.change


def _episode_text(episode: Episode, report: Report) -> str:
    clock, onset, ended = report.scope.clock, episode.onset, episode.ended
    when = say("from {time}", time=clock(onset)) if onset else say("from an unknown time")
    when += say(" until {time}", time=clock(ended)) if ended else say(", with no recovery seen")
    when += f" ({duration(ended - onset)})" if onset and ended else ""
    slight = "" if episode.verdict is Verdict.INCIDENT else f" · {say('slight')}"
    return f"{episode.service} · {say(episode.kind)} · {when}{slight}"
