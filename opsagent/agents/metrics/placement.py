"""Which of the services in trouble ran on a saturated node. One query, and only then."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opsagent.agents.extras import attempt
from opsagent.diagnosis.rules import saturated_machines
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import SYMPTOMS, Signal, Subtype
from opsagent.sources.matchers import any_of
from opsagent.sources.protocols import PromqlSource
from opsagent.util.units import MINUTE, Span, Unit, counted

# A node holds about a hundred pods, which bounds the answer.
_MAX_NODES = 3
# Just before the onset, as a node under pressure evicts its pods.
_LOOK_BACK_SECONDS = 2 * MINUTE


def placements(
    source: PromqlSource | None, evidence: Sequence[Evidence], context: Context
) -> Iterator[Evidence]:
    hurt = sorted({fact.service for fact in evidence if fact.abnormal and fact.signal in SYMPTOMS})
    full = sorted(saturated_machines(evidence), key=lambda fact: -fact.strength)
    onsets = [fact.onset for fact in full if fact.onset]
    if not (source and onsets and len(hurt) > 1):
        return
    nodes = list(dict.fromkeys(fact.service for fact in full if fact.onset))[:_MAX_NODES]
    query = f"kube_pod_info{{{any_of('node', nodes)}}}"
    query = f"max by (cluster, namespace, pod, node) ({query})"
    span = Span(onsets[0] - _LOOK_BACK_SECONDS, onsets[0])
    pods = attempt("place pods on nodes", lambda own: source.evaluate(query, span, own), context)
    counts = Counter((pod.labels.get("node", ""), pod.service) for pod in pods or ())
    for node in sorted({node for node, _ in counts}):
        for service in hurt:
            count = counts[node, service]
            yield Evidence(
                service=service,
                labels={"node": node},
                signal=Signal.OTHER,
                subtype=Subtype.PLACEMENT,
                measure="pods on the node",
                statement=f"had {counted(count, 'pod')} on {node}",
                before=count,
                during=count,
                unit=Unit.COUNT,
                abnormal=False,
                query=query,
            )
