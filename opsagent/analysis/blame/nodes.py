"""A saturated machine as the one cause of the services that broke with it."""

from collections.abc import Sequence

from opsagent.analysis.blame.lineup import Lineup, Ruling, broke_together, led, symptoms_of
from opsagent.analysis.ranking import Standing
from opsagent.domain.diagnosis import Confidence, Rule
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import Signal
from opsagent.domain.units import Unit

# The measure of a fact that counts a service's pods on the machine in its `node` label.
PLACEMENT = "pods on the node"
_RESOURCES = (Signal.CPU, Signal.MEMORY, Signal.DISK, Signal.CONNECTION_POOL)
_SERVING = (Signal.TRAFFIC, Signal.LATENCY, Signal.OWN_TIME)


def saturated_machines(evidence: Sequence[Evidence]) -> list[Evidence]:
    """What ran out in those that serve no requests. Cores or bytes may be any batch job's."""
    serving = {fact.service for fact in evidence if fact.signal in _SERVING}
    return [
        fact
        for fact in evidence
        if fact.abnormal and fact.signal in _RESOURCES and fact.unit in (Unit.RATIO, Unit.COUNT)
        if fact.service not in serving
    ]


def blame_node(lineup: Lineup, evidence: Sequence[Evidence]) -> bool:
    machines = {f.service for f in saturated_machines(evidence) if f.service not in lineup.graph}
    hurt = broke_together(lineup, but=machines)
    for node in (one for one in lineup.ranked() if one.service in machines):
        placed = {one.service: _placement(lineup, one, node.service) for one in hurt}
        elsewhere = {name for name, fact in placed.items() if fact and not fact.during}
        victims = [one for one in hurt if led(node, one) and one.service not in elsewhere]
        if len(victims) < 2:
            continue
        proof = [fact for one in victims if (fact := placed[one.service])]
        sure = len(proof) == len(victims)
        lineup.blame(node.service, victims)
        lineup.rulings[node.service] = Ruling(Confidence.HIGH if sure else Confidence.MEDIUM)
        facts = [node.clues[0].fact, *(symptoms_of(one)[0].fact for one in victims), *proof]
        rule = Rule.RUN_ON_NODE if sure else Rule.SHARED_NODE
        lineup.note(rule, node.service, (one.service for one in victims), facts)
        return True
    return False


def _placement(lineup: Lineup, standing: Standing, node: str) -> Evidence | None:
    own = lineup.facts(standing.service)
    return next((f for f in own if f.measure == PLACEMENT and f.labels.get("node") == node), None)
