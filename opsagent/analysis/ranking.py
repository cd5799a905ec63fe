"""Scores each service as the origin of the trouble. Reads signals, never agents or sources."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opsagent.analysis.clues import BLUR_SECONDS, Clue, clue_from
from opsagent.analysis.echoes import explained, mirrors
from opsagent.analysis.graph import CallGraph
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal
from opsagent.domain.units import Unit

# What is left of a clue that something further down the call chain explains.
_ECHO = 0.15
# An origin gains this share of the worst symptom that it causes in a caller, up to its own size.
_CREDIT = 0.5
# For a symptom that no caller felt, and for a lone cause beside normal latency and errors.
_UNFELT, _UNFELT_IN_A_VERDICT = 0.6, 0.85
_UNFELT_BURST = 0.25
# For the latency of a service whose own time stayed normal. Traces are a sample, and may miss it.
_NOT_ITS_OWN = 0.5
# For a symptom at the end of the known calls, which a service that much busier shows too.
_MIRROR, _BUSIER = 0.5, 1.5
# Views of one thing, which must not add up.
_COUNTED_AS = dict.fromkeys(LOG_SIGNALS, Signal.LOG_ERRORS) | {
    Signal.OWN_TIME: Signal.LATENCY,
    Signal.PEER_TIME: Signal.LATENCY,
}


@dataclass(frozen=True, slots=True)
class Standing:
    service: str
    score: float  # as the origin
    harm: float  # how badly it was hurt, wherever the cause lies
    clues: list[Clue]  # one episode, heaviest first
    affects: tuple[str, ...]

    @property
    def gravity(self) -> float:
        """What it adds to the verdict. Being felt by callers shows the origin, not more harm."""
        return min(self.harm, self.score * _UNFELT_IN_A_VERDICT / _UNFELT)


def rank(evidence: Sequence[Evidence], graph: CallGraph, scope: Scope) -> list[Standing]:
    board = _Board(evidence, graph, scope)
    return sorted(map(board.standing, board.clues), key=lambda one: (-one.score, one.service))


class _Board:
    def __init__(self, evidence: Sequence[Evidence], graph: CallGraph, scope: Scope) -> None:
        self._graph, self._asked = graph, scope.services
        self._measured = {(fact.service, fact.signal) for fact in evidence}
        self._traffic = {f.service: f.before or 0.0 for f in evidence if f.signal is Signal.TRAFFIC}
        self.clues: dict[str, list[Clue]] = {}
        for fact in evidence:
            if clue := clue_from(fact, scope):
                self.clues.setdefault(fact.service, []).append(clue)
        self._explained: defaultdict[Clue, float] = defaultdict(float)
        self._felt_as: defaultdict[Clue, list[Clue]] = defaultdict(list)
        for service, own in self.clues.items():
            # Services that call each other would otherwise explain each other away.
            below = [name for name in graph.below(service) if service not in graph.below(name)]
            for origin in (clue for name in below for clue in self.clues.get(name, ())):
                for echo in own:
                    share = explained(echo, origin)
                    self._explained[echo] = max(self._explained[echo], share)
                    if share >= 0.5 and echo.fact.signal in SYMPTOMS:
                        self._felt_as[origin].append(echo)
        self._explained |= dict.fromkeys(self._failing_beside_a_crash(), 1.0)
        calm = [fact for fact in evidence if fact.signal is Signal.OWN_TIME and not fact.moved]
        self._waiting = {
            clue
            for fact in calm
            for clue in self.clues.get(fact.service, ())
            if clue.fact.signal is Signal.LATENCY and _seen_across(fact, clue)
            if self._may_lie_elsewhere(clue)
        }

    def _failing_beside_a_crash(self) -> Iterator[Clue]:
        """With no call graph, failures that begin as another service stops are its doing."""
        if any(service in self._graph for service in self.clues):
            return
        dated = [clue for own in self.clues.values() for clue in own if clue.fact.onset]
        failures = [clue for clue in dated if clue.fact.signal in LOG_SIGNALS | {Signal.ERRORS}]
        for crash in (clue for clue in dated if clue.fact.signal is Signal.CRASH):
            for clue in (one for one in failures if one.fact.service != crash.fact.service):
                if abs(clue.span.start - crash.span.start) <= BLUR_SECONDS and explained(
                    clue, crash
                ):
                    yield clue

    def _may_lie_elsewhere(self, slow: Clue) -> bool:
        """With nothing else to take the blame, slow latency keeps its weight, and the verdict."""
        service = slow.fact.service
        beside = {clue.fact.signal for clue in self.clues[service] if clue.coincides(slow)}
        if beside & (LOCALISED | CAUSES | {Signal.CALLS}):
            return False
        below = self._graph.below(service)
        return any(
            clue.coincides(slow) and clue.weight >= slow.weight * _NOT_ITS_OWN
            for name, clues in self.clues.items()
            for clue in clues
            if name in below or clue.fact.signal in LOCALISED
        )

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
        """Each signal counts once, and so do the logs as a whole, and latency with its parts."""
        best: defaultdict[Signal, float] = defaultdict(float)
        for clue in episode:
            signal = _COUNTED_AS.get(clue.fact.signal, clue.fact.signal)
            best[signal] = max(best[signal], worth(clue))
        service = episode[0].fact.service
        watched = any((service, signal) in self._measured for signal in SYMPTOMS)
        signals = {clue.fact.signal for clue in episode}
        felt = any(self._felt_as[clue] for clue in episode)
        quiet = (CAUSES - {Signal.CRASH}) | (frozenset() if felt else LOCALISED | {Signal.CALLS})
        unfelt = watched and len(best) == 1 and signals <= quiet
        # New pods and jobs burn CPU for a while. Throttling, or a share of a limit, says more.
        burst = all(clue.fact.ended and clue.fact.unit is Unit.CORES for clue in episode)
        return sum(best.values()) * (1 if not unfelt else _UNFELT_BURST if burst else _UNFELT)

    def _as_origin(self, clue: Clue) -> float:
        share = self._explained[clue]
        unexplained = self._unexplained(clue) * (_MIRROR if self._is_mirror(clue) else 1)
        return share * clue.weight * _ECHO + (1 - share) * unexplained

    def _is_mirror(self, clue: Clue) -> bool:
        """A busier service, with no known calls to or from this one, shows the same."""
        service, graph = clue.fact.service, self._graph
        if clue.fact.signal not in SYMPTOMS or not (own := self._traffic.get(service)):
            return False
        return any(
            self._explained[other] < 0.5 and mirrors(clue, other, own / self._traffic[name])
            for name, others in self.clues.items()
            if self._traffic.get(name, 0) >= _BUSIER * own
            if service in graph and not graph.callees(service) and service not in graph.below(name)
            for other in others
        )

    def _unexplained(self, clue: Clue) -> float:
        service, signal = clue.fact.service, clue.fact.signal
        if clue in self._waiting:
            return clue.weight * _NOT_ITS_OWN
        if signal not in SYMPTOMS | LOCALISED | {Signal.CRASH}:
            return clue.weight
        if felt := self._felt_as[clue]:
            return clue.weight + _CREDIT * min(clue.weight, max(echo.weight for echo in felt))
        if signal in LOCALISED:
            return clue.weight  # `_total` asks whether anyone felt it
        watched = any((caller, signal) in self._measured for caller in self._graph.callers(service))
        return clue.weight * (_UNFELT if watched and service not in self._asked else 1)


def _seen_across(fact: Evidence, clue: Clue) -> bool:
    """Whether the fact has samples both from before the clue and from while it lasted."""
    if not (curve := fact.curve):
        return False
    step = (curve.end - curve.start) / len(curve.values)
    starts = [curve.start + n * step for n, value in enumerate(curve.values) if value is not None]
    during = any(clue.span.start <= start <= clue.span.end for start in starts)
    return during and starts[0] + step <= clue.span.start
