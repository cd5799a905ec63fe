"""Extends the day before's excuse to traces, which are not compared with it themselves."""

from collections.abc import Sequence

from opsagent.analysis.clues import BLUR_SECONDS
from opsagent.analysis.graph import CallGraph
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import LOCALISED, Signal
from opsagent.domain.time import MINUTE

_LOAD = (Signal.LATENCY, Signal.CPU, Signal.TRAFFIC)
# Sampled times on a ramp cross the bar a good deal later than the load does.
_LATER_SECONDS = 15 * MINUTE


def without_routine_parts(evidence: Sequence[Evidence], graph: CallGraph) -> list[Evidence]:
    """A part of a latency is routine where the load is, and the whole shows nothing unusual."""
    daily = [fact for fact in evidence if fact.routine and fact.signal in _LOAD]
    wholes = [fact for fact in evidence if fact.signal is Signal.LATENCY]
    usual = {fact.service for fact in wholes} - {fact.service for fact in wholes if fact.abnormal}

    def excused(fact: Evidence) -> Evidence:
        if not (fact.abnormal and fact.signal in LOCALISED and fact.service in usual):
            return fact
        near = {fact.service, *graph.below(fact.service)}
        if not any(load.service in near and _during(fact, load) for load in daily):
            return fact
        text = f"{fact.statement}, under a load that was there a day earlier too"
        return fact.model_copy(update={"abnormal": False, "routine": True, "statement": text})

    return list(map(excused, evidence)) if daily else list(evidence)


def _during(fact: Evidence, load: Evidence) -> bool:
    began = fact.onset and load.onset and abs(fact.onset - load.onset) <= _LATER_SECONDS
    outlasts = load.ended and not (fact.ended and fact.ended <= load.ended + 2 * BLUR_SECONDS)
    return bool(began and not outlasts)
