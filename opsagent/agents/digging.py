"""What the measurements that dig into a suspect share: its trouble, and the facts that result."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Literal

from pydantic import Field

from opsagent.agents.base import Lead, OfService
from opsagent.analysis.breakdown import (
    Concentration,
    Shares,
    best_concentrations,
    concentration,
    may_hold_harm,
)
from opsagent.analysis.thresholds import BLUR_SECONDS
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import DETAILS, SYMPTOMS, Signal, Subtype
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, Span, Unit, listed, quantity

_MAX_VALUE_LENGTH = 60
_ALL = 0.97  # of the harm; the rest is the noise of its baseline
_TIME_SHARE = 0.7  # of the time left, so that one slow measurement does not lose the next

Sampled = tuple[Mapping[str, str], bool]  # a request's fields, and whether it was harmed


class BreakdownArguments(OfService):
    """The arguments of a tool that breaks a service's harm down."""

    of: Literal["errors", "rejections", "latency", "traffic"] | None = Field(
        default=None, description="default: what is abnormal"
    )


@dataclass(frozen=True, slots=True)
class Trouble:
    """One service's trouble: how it shows, and the times to compare. Each is an hour at most."""

    service: str
    signal: Signal  # errors, rejections, latency or traffic
    before: Span
    during: Span

    @classmethod
    def of(cls, lead: Lead, service: str, signal: str | None = None) -> "Trouble":
        """Take the time of the service as a suspect, or of the first suspect, or of the window."""
        suspects = sorted(lead.suspects, key=lambda suspect: suspect.service != service)
        dated = next((suspect for suspect in suspects if suspect.onset), None)
        facts = [f for f in lead.swept if f.service == service and f.subtype not in DETAILS]
        shown = _main_symptom(fact for fact in facts if fact.abnormal)
        timed = dated if dated and dated.service == service else shown or dated
        onset = (timed and timed.onset) or lead.scope.focus or lead.scope.start
        end = (timed and timed.ended) or lead.scope.end
        is_figure = any(f.abnormal and f.subtype is Subtype.ASKED_FIGURE for f in facts)
        signal = signal or (shown and shown.signal) or (Signal.TRAFFIC if is_figure else "errors")
        return cls.between(service, Signal(signal), onset, end)

    @classmethod
    def between(cls, service: str, signal: Signal, onset: float, end: float) -> "Trouble":
        before = Span(onset - HOUR, onset - BLUR_SECONDS)  # a rate shows its onset late
        return cls(service, signal, before, Span(onset, min(max(end, onset + 1), onset + HOUR)))

    @property
    def span(self) -> Span:
        return Span(self.before.start, self.during.end)


def _main_symptom(abnormal: Iterable[Evidence]) -> Evidence | None:
    """Return the strongest symptom, or else a change in traffic."""
    facts = [fact for fact in abnormal if fact.signal in (*SYMPTOMS, Signal.TRAFFIC)]
    return max(facts, key=lambda fact: (fact.signal in SYMPTOMS, fact.strength), default=None)


def named_values(found: Concentration) -> str:
    """Return a field and its values, as in 'region eu-1 and eu-2'."""
    values = [one_line(value, _MAX_VALUE_LENGTH) for value in found.values]
    return f"{one_line(found.field, _MAX_VALUE_LENGTH)} {listed(values)}"


def breakdown_fact(
    trouble: Trouble, found: Concentration, harm: str, figures: str, query: str
) -> Evidence:
    """Build the fact that a few values hold `harm`, such as 'new error lines'."""
    affected = f"{named_values(found)} {'are' if found.values[1:] else 'is'} affected"
    affected = f"only {affected}" if found.harm_share >= _ALL else f"{affected} most"
    return Evidence(
        service=trouble.service,
        labels={found.field: ", ".join(found.values)},
        signal=Signal.OTHER,
        subtype=Subtype.BREAKDOWN,
        measure=f"share of the {harm}",
        statement=f"{affected}: {figures}",
        before=round(found.share_before, 4),
        during=round(found.harm_share, 4),
        unit=Unit.RATIO,
        abnormal=True,
        strength=round(found.merit, 2),
        onset=trouble.during.start,
        query=query,
    )


def sampled_breakdown(
    trouble: Trouble, before: Sequence[Sampled], during: Sequence[Sampled], harm: str, query: str
) -> list[Evidence]:
    """Break `harm`, such as 'slow requests', down in samples of a service's requests."""
    amounts: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(
        lambda: defaultdict(lambda: [0.0, 0.0, 0.0])
    )
    usual = len(during) / max(1, len(before))  # what was harmed before would be harmed anyway
    for requests, if_harmed, if_spared in (
        (before, (-usual, 1, 0), (0, 1, 0)),
        (during, (1, 0, 0), (0, 0, 1)),
    ):
        for fields, is_harmed in requests:
            for name, value in fields.items():
                added = if_harmed if is_harmed else if_spared
                amounts[name][value] = list(map(add, amounts[name][value], added))
    found = (
        concentration(name, shares, sum(each.harm for each in shares.values()))
        for name, by_value in amounts.items()
        if may_hold_harm(name)
        for shares in [{value: Shares(*each) for value, each in by_value.items()}]
    )
    facts = (
        breakdown_fact(trouble, one, harm, shares_of(one, f"{harm} in a sample", "requests"), query)
        for one in best_concentrations(found)
    )
    return [fact.model_copy(update={"estimated": True}) for fact in facts]


def shares_of(found: Concentration, harm: str, whole: str) -> str:
    held, usual = (quantity(x, Unit.RATIO) for x in (found.harm_share, found.share_before))
    return f"{held} of the {harm}, against {usual} of the {whole} before"


def looked_up(service: str, measure: str, statement: str, query: str) -> Evidence:
    """Return what a tool found as a fact that can be cited: a line, a count, a list or nothing."""
    return Evidence(
        service=service,
        signal=Signal.OTHER,
        subtype=Subtype.LOOKED_UP,
        measure=measure,
        statement=statement,
        before=None,
        during=None,
        unit=Unit.UNKNOWN,
        abnormal=False,
        query=query,
    )


def if_exact(
    what: str, measure: Callable[[Context], Sequence[Evidence]], context: Context
) -> Sequence[Evidence]:
    """Run a measurement, and keep its facts only if the source answered every query in full.

    "Only this tenant" and "not logged before" would be false claims from a part of the data.
    """
    own = replace(context, gaps=[], optional=True)
    try:
        with own.sooner(_TIME_SHARE) as limited:
            facts = measure(limited)
        if not own.gaps:
            return facts
        reason = own.gaps[0].text
    except SourceError as error:
        reason = str(error)
    except OutOfTimeError:
        reason = f"{own.last_source} took too long."
    context.note_gap(f"Could not {what}: {reason}")
    return ()
