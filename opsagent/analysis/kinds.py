"""Which kind of cause a suspect's clues point at."""

from collections import defaultdict

from opsagent.analysis.causes import is_oom_kill, kind_shown_by
from opsagent.analysis.clues import BLUR_SECONDS, Clue
from opsagent.analysis.ranking import Standing
from opsagent.analysis.standings import onset_of
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import Signal
from opsagent.domain.time import MINUTE

# A surge may take this long to use up a service's headroom.
_BUILD_UP_SECONDS = 15 * MINUTE
_OF_OVERLOAD = (Kind.CPU, Kind.LATENCY)
# These have causes of their own too often for a mild rise in traffic to explain them.
_OF_A_FLOOD = (Kind.CONNECTION_POOL, Kind.QUEUE_LAG, Kind.ERRORS)
_STRAIN = (Signal.CPU, Signal.LATENCY, Signal.OWN_TIME)
_KIND_WITHOUT_A_CAUSE = {
    **dict.fromkeys((Signal.LATENCY, Signal.OWN_TIME, Signal.PEER_TIME), Kind.LATENCY),
    **dict.fromkeys((Signal.TRAFFIC, Signal.CALLS), Kind.UNKNOWN),
}


def kind_of(standing: Standing, own: list[Evidence]) -> tuple[Kind, list[Evidence]]:
    """And the facts that decide it. A cause must be weighty, or be logged right at the onset."""
    by_kind: defaultdict[Kind, list[Clue]] = defaultdict(list)
    for clue in standing.clues:
        weighty = clue.weight >= standing.clues[0].weight / 4
        said_so = clue.fact.pattern and abs(clue.span.start - onset_of(standing)) <= BLUR_SECONDS
        if (kind := kind_shown_by(clue.fact)) and (weighty or said_so):
            by_kind[kind].append(clue)
    if any(is_oom_kill(clue.fact) for clue in by_kind.get(Kind.MEMORY, ())):
        by_kind[Kind.MEMORY] += by_kind.pop(Kind.CRASH, [])
    if Kind.CPU in by_kind:  # a starved process is slow to read its sockets
        by_kind[Kind.CPU] += by_kind.pop(Kind.NETWORK, [])
    if by_kind:
        kind = max(by_kind, key=lambda one: sum(clue.weight for clue in by_kind[one]))
        deciding = [clue.fact for clue in by_kind[kind]]
    else:
        deciding = [standing.clues[0].fact]
        kind = _KIND_WITHOUT_A_CAUSE.get(deciding[0].signal, Kind.ERRORS)
    surges = [
        fact
        for fact in own
        if fact.signal is Signal.TRAFFIC
        and fact.rose
        and -_BUILD_UP_SECONDS <= (fact.onset or 0) - onset_of(standing) <= BLUR_SECONDS
    ]
    doubled = any((fact.during or 0) >= 2 * (fact.before or 0) for fact in surges)
    strained = kind is Kind.ERRORS and any(fact.signal in _STRAIN for fact in own)
    if (surges and (kind in _OF_OVERLOAD or strained)) or (doubled and kind in _OF_A_FLOOD):
        return Kind.TRAFFIC, [*surges, *deciding]
    return kind, deciding
