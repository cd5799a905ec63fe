"""A service that goes on serving, while those that it calls fall idle, cuts its work short."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from opsagent.analysis.thresholds import TRAFFIC_STOPPED
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.severity import fell_to
from opsagent.domain.evidence import Call, Evidence
from opsagent.domain.signals import CAUSES, SYMPTOMS, Signal
from opsagent.util.units import listed


def dropped_calls(evidence: Sequence[Evidence], calls: Iterable[Call]) -> Iterator[Evidence]:
    graph = CallGraph(calls)
    troubled = {f.service for f in evidence if f.abnormal and f.signal in SYMPTOMS | CAUSES}
    traffic = {fact.service: fact for fact in evidence if fact.signal is Signal.TRAFFIC}
    serving = {name for name, fact in traffic.items() if fact.rose or not fact.abnormal}
    by_caller = defaultdict(list)
    for name, fact in traffic.items():
        # Where it has several callers, or trouble of its own, the fault is more likely its own.
        if (
            fell_to(fact, TRAFFIC_STOPPED)
            and name not in troubled
            and len(graph.callers(name)) == 1
        ):
            by_caller[next(iter(graph.callers(name)))].append(fact)
    for caller, idle in by_caller.items():
        if caller in serving:
            clearest = max(idle, key=lambda fact: fact.strength)
            others = sorted(fact.service for fact in idle if fact is not clearest)
            also = f", and those to {listed(others)} stopped too" if others else ""
            measure = f"calls to {clearest.service}"
            yield clearest.model_copy(
                update={
                    "service": caller,
                    "labels": {},
                    "signal": Signal.CALLS,
                    "measure": measure,
                    "statement": clearest.statement.replace(clearest.measure, measure, 1) + also,
                }
            )
