"""What the views of a report have in common, and the report as JSON."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote
from zoneinfo import ZoneInfo

from opsagent.domain.diagnosis import Episode, Rule, Suspect, Verdict, meaning_of_rule
from opsagent.domain.evidence import Curve, Evidence, Statement
from opsagent.domain.report import DryRun, PastIncident, Report
from opsagent.domain.signals import VITAL_SIGNS, Signal
from opsagent.util.text import MASK
from opsagent.util.units import counted, duration, listed

if TYPE_CHECKING:
    from opsagent.domain.answer import Answer

# With no @ before the path, it holds no user or password.
_WEB = re.compile(r"((?ai:https?)://(?:[\w.%-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]+)?)([/?#]\S*)?")
# None of these can end a link in Markdown, HTML, Slack or a terminal.
_HARMLESS = "%/?#&=:,+@"

SIMULATED = "Simulated data: this is the built-in demo shop."
_BARS = "▁▂▃▄▅▆▇"  # a full block would run into the row above


def safe_link(link: str | None) -> str | None:
    """A web address in plain ASCII. None for anything else, or one that was masked or cut."""
    if not (link and link.isprintable() and (found := _WEB.fullmatch(link))):
        return None
    if MASK.removesuffix("]") in link or link.endswith("…"):
        return None
    return quote(found[1], safe=":/[]%") + quote(found[2] or "", safe=_HARMLESS)


def sparkline(curve: Curve | None, width: int) -> str:
    """Drawn from zero, with headroom, so that a steady series looks steady."""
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
    """'E1, E4–E7'."""
    runs: list[list[int]] = []
    for number in sorted({int(id_[1:]) for id_ in ids}):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(
        f"E{run[0]}–E{run[-1]}" if len(run) > 2 else ", ".join(f"E{n}" for n in run) for run in runs
    )


def describe(suspect: Suspect) -> str:
    labels = ", ".join(f"{key} {value}" for key, value in suspect.labels.items())
    name = f"{suspect.service} ({labels})" if labels else suspect.service
    text = f"{name} · {suspect.kind} · {suspect.confidence} confidence"
    return text if suspect.measured else f"{text} · not measured"


def path(report: Report) -> str:
    return " → ".join(report.suspects[0].path) if report.suspects else ""


def rivals(report: Report) -> list[Suspect]:
    """The suspects after the first, but for those that it explains."""
    return [one for one in report.suspects[1:] if one.who not in report.suspects[0].affects]


def chain(report: Report) -> list[Evidence]:
    """The evidence that the verdict rests on, most telling first."""
    if not report.suspects:
        asked = [fact for fact in report.evidence if fact.service in report.scope.services]
        vital = [fact for fact in report.evidence if fact.signal in VITAL_SIGNS]
        usual = asked or sorted(vital, key=lambda fact: fact.signal is not Signal.LATENCY)
        return [
            fact for fact in usual if not (fact.abnormal or fact.model_written or _is_idle(fact))
        ]
    by_id = {fact.id: fact for fact in report.evidence}
    leads = [
        report.suspects[0],
        *(rivals(report) if report.verdict is Verdict.INCONCLUSIVE else ()),
    ]
    facts = [by_id[id_] for suspect in leads for id_ in suspect.evidence]
    # A second log pattern says less than a first look at another signal.
    firsts = {(f.who, f.signal, f.unit): f.id for f in reversed(facts)}.values()
    facts.sort(key=lambda fact: fact.id not in firsts)
    # Last, as the timeline has it already.
    return facts + [by_id[id_] for id_ in dict.fromkeys(one.trigger for one in leads) if id_]


def _is_idle(fact: Evidence) -> bool:
    return fact.signal is Signal.CHANGE and not fact.change


def state(fact: Evidence) -> str:
    if fact.change:
        return "trigger" if fact.abnormal else "change"
    return "abnormal" if fact.abnormal else "excused" if fact.routine else "normal"


def example_traces(facts: Sequence[Evidence]) -> list[Evidence]:
    return [fact for fact in facts if fact.trace_ids]


def alert_queries(report: Report) -> list[str]:
    return list(dict.fromkeys(alert.query for alert in report.alerts if alert.query))


def links(report: Report) -> dict[str, str]:
    """By the id of the evidence, and only those that are safe to show."""
    return {fact.id: link for fact in report.evidence if (link := safe_link(fact.link))}


def minor_changes(report: Report) -> list[Evidence]:
    """What moved, but too little to make its service a suspect."""
    named = {s.who for s in report.elsewhere} | {n for s in report.elsewhere for n in s.affects}
    changed = [
        fact
        for fact in report.evidence
        if fact.abnormal or fact.excuse == Rule.CHRONIC
        if not fact.model_written and fact.who not in named
    ]
    changed = [fact for fact in changed if not fact.change]
    return [] if report.suspects else sorted(changed, key=lambda fact: -fact.strength)


def resolution(incident: PastIncident | None) -> list[tuple[str, str]]:
    parts = (("cause", incident.cause), ("fix", incident.fix)) if incident else ()
    return [(name, text) for name, text in parts if text]


def window(report: Report) -> str:
    scope = report.scope
    if scope.baseline_start >= scope.start:
        return f"{scope.describe()}, against what precedes each change"
    return f"{scope.describe()}, against a baseline from {scope.clock(scope.baseline_start)}"


def coverage(report: Report) -> str:
    """In one line: what was checked, and for how many of the services."""
    if not (rows := report.coverage):
        return ""
    areas = dict.fromkeys(area for row in rows for area in (*row.checked, *row.unchecked))
    counts = {area: sum(area in row.checked for row in rows) for area in areas}
    checked = [area if n == len(rows) else f"{area} ({n})" for area, n in counts.items() if n]
    whom = rows[0].service if len(rows) == 1 else counted(len(rows), "service")
    missing = [area for area, n in counts.items() if not n]
    text = f"Checked {listed(checked) or 'nothing'} of {whom}"
    others = " or ".join(filter(None, [", ".join(missing[:-1]), *missing[-1:]]))
    return f"{text}; not {others}" if missing and checked else text


def unchecked(report: Report) -> list[str]:
    """Why anything was not checked, once for each reason."""
    by_reason: dict[tuple[str, str], list[str]] = {}
    for row in report.coverage:
        for area, reason in row.unchecked.items():
            by_reason.setdefault((area, reason), []).append(row.service)
    return [
        f"Did not check the {area} of {listed(services)}. {reason}"
        for (area, reason), services in by_reason.items()
    ]


def scored(report: Report) -> list[Suspect]:
    return [one for one in (*report.suspects, *report.elsewhere) if one.score is not None]


def score_steps(suspect: Suspect) -> list[Statement]:
    """Its severity, and then each rule's factor."""
    steps = [Statement(text=f"{suspect.severity or 0:.2f} severity of its evidence")]
    return steps + [
        Statement(
            text=f"× {one.factor:.2f} {one.rule}: {meaning_of_rule(one.rule)}",
            evidence=one.evidence,
        )
        for one in suspect.adjustments
    ]


def episodes(report: Report) -> list[Statement]:
    """None where the suspects say it all."""
    told = [(one.who, one.onset) for one in (*report.suspects[:1], *report.elsewhere)]
    if all((one.service, one.onset) in told for one in report.episodes):
        return []
    return [Statement(text=_episode(one, report), evidence=one.evidence) for one in report.episodes]


def _episode(episode: Episode, report: Report) -> str:
    clock, onset, ended = report.scope.clock, episode.onset, episode.ended
    when = f"from {clock(onset)}" if onset else "from an unknown time"
    when += f" until {clock(ended)}" if ended else ", with no recovery seen"
    when += f" ({duration(ended - onset)})" if onset and ended else ""
    slight = "" if episode.verdict is Verdict.INCIDENT else " · slight"
    return f"{episode.service} · {episode.kind} · {when}{slight}"


def effort(report: Report) -> str:
    usage = report.usage
    text = f"{counted(usage.queries, 'query', 'queries')} in {usage.seconds:.1f} s"
    if not (model := report.model):
        return text
    tokens = counted(usage.prompt_tokens + usage.completion_tokens, "token")
    parts = [text, f"{counted(usage.model_calls, 'call')} to {model.name}, {tokens}"]
    if model.dropped_sentences:
        parts.append(
            f"{counted(model.dropped_sentences, 'sentence')} of it left out as unsupported"
        )
    return " · ".join([*parts, f"skills: {', '.join(model.skills)}"] if model.skills else parts)


def conclusion(report: Report) -> Statement:
    return (report.model and report.model.conclusion) or Statement(text=report.summary)


def reasoning(report: Report) -> list[Statement]:
    return [*report.inferences, *(note for note in report.notes if note.kind == "infers")]


def second_opinion(report: Report) -> list[Statement]:
    return [opinion] if report.model and (opinion := report.model.second_opinion) else []


def backing(statement: Statement) -> str:
    """'E1, E2', with a mark where a model wrote the sentence."""
    return ("model: " if statement.by else "") + citation(statement.evidence)


def model_written(report: Report) -> list[Evidence]:
    return [fact for fact in report.evidence if fact.model_written]


def as_json(document: Report | DryRun) -> str:
    return document.model_dump_json(indent=2, context={"zone": document.scope.zone}) + "\n"


def answer_json(answer: "Answer", indent: int | None) -> str:
    return answer.model_dump_json(indent=indent, context={"zone": ZoneInfo(answer.timezone)}) + "\n"
