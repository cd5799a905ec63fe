"""Scores each service as the origin of the trouble. Reads signals, never agents or sources."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opsagent.analysis.clues import Clue, clue_from
from opsagent.analysis.graph import CallGraph
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, LOG_SIGNALS, SYMPTOMS, Signal

# What is left of a clue that something further down the call chain explains.
_ECHO = 0.15
# An origin gains this share of the worst symptom that it causes in a caller.
_CREDIT = 0.5
# For a symptom that no caller felt, and for a lone cause beside normal latency and errors.
_UNFELT = 0.6


@dataclass(frozen=True, slots=True)
class Standing:
    service: str
    score: float  # as the origin
    harm: float  # how badly it was hurt, wherever the cause lies
    clues: list[Clue]  # one episode, heaviest first
    affects: tuple[str, ...]


def rank(evidence: Sequence[Evidence], graph: CallGraph, scope: Scope) -> list[Standing]:
    board = _Board(evidence, graph, scope)
    return sorted(map(board.standing, board.clues), key=lambda one: (-one.score, one.service))


class _Board:
    def __init__(self, evidence: Sequence[Evidence], graph: CallGraph, scope: Scope) -> None:
        self._graph, self._asked = graph, scope.services
        self._measured = {(fact.service, fact.signal) for fact in evidence}
        self.clues: dict[str, list[Clue]] = {}
        for fact in evidence:
            if clue := clue_from(fact, scope):
                self.clues.setdefault(fact.service, []).append(clue)
        self._echoes: set[Clue] = set()
        self._felt_as: defaultdict[Clue, list[Clue]] = defaultdict(list)
        for service, own in self.clues.items():
            # Services that call each other would otherwise explain each other away.
            below = [name for name in graph.below(service) if service not in graph.below(name)]
            for origin in (clue for name in below for clue in self.clues.get(name, ())):
                for echo in filter(origin.explains, own):
                    self._echoes.add(echo)
                    if echo.fact.signal in SYMPTOMS:
                        self._felt_as[origin].append(echo)

    def standing(self, service: str) -> Standing:
        own = self.clues[service]
        episodes = [[clue for clue in own if clue.coincides(anchor)] for anchor in own]
        episode = max(episodes, key=lambda clues: self._total(clues, self._as_origin))
        felt = {echo.fact.service for clue in episode for echo in self._felt_as[clue]}
        return Standing(
            service,
            score=self._total(episode, self._as_origin),
            harm=max(self._total(clues, lambda clue: clue.weight) for clues in episodes),
            clues=sorted(episode, key=lambda clue: -clue.weight),
            affects=tuple(sorted(felt)),
        )

    def _total(self, episode: list[Clue], worth: Callable[[Clue], float]) -> float:
        """Each signal counts once, and so do the logs as a whole."""
        best: defaultdict[Signal, float] = defaultdict(float)
        for clue in episode:
            signal = Signal.LOG_ERRORS if clue.fact.signal in LOG_SIGNALS else clue.fact.signal
            best[signal] = max(best[signal], worth(clue))
        service = episode[0].fact.service
        watched = any((service, signal) in self._measured for signal in SYMPTOMS)
        unfelt = watched and len(best) == 1 and best.keys() <= CAUSES - {Signal.CRASH}
        return sum(best.values()) * (_UNFELT if unfelt else 1)

    def _as_origin(self, clue: Clue) -> float:
        service, signal = clue.fact.service, clue.fact.signal
        if clue in self._echoes:
            return clue.weight * _ECHO
        if signal not in SYMPTOMS | {Signal.CRASH}:
            return clue.weight
        if felt := self._felt_as[clue]:
            return clue.weight + min(clue.weight, _CREDIT * max(echo.weight for echo in felt))
        watched = any((caller, signal) in self._measured for caller in self._graph.callers(service))
        return clue.weight * (_UNFELT if watched and service not in self._asked else 1)
