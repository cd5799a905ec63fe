"""Works out one service's count from the counts and lines that were recorded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opsagent.analysis.logs.levels import passes
from opsagent.domain.logs import LineFilter, LogLine
from opsagent.domain.signals import Floats
from opsagent.sources.recording.format import StoredAnswer
from opsagent.sources.recording.pool import RecordedLines, includes
from opsagent.sources.recording.translation import filter_of, span_of
from opsagent.util.units import Span


@dataclass(frozen=True)
class LineTally:
    lines: Floats  # in each step
    used: tuple[StoredAnswer, ...] = ()
    spread_from: int = 0  # a recorded step that had to be split evenly
    estimated: bool = False
    unfounded: bool = False  # an estimate with no such line to go by


@dataclass(frozen=True)
class Counting:
    """Each filter names one service. `edges` are the bounds of the steps."""

    counts: Sequence[StoredAnswer]
    pool: RecordedLines
    edges: Floats

    def tally(self, wanted: LineFilter) -> LineTally | None:
        counted = self.rebinned(wanted)
        if counted and not counted.spread_from:
            return counted
        return self._from_lines(wanted) or counted or self._estimated(wanted)

    def rebinned(self, wanted: LineFilter) -> LineTally | None:
        """Joins recorded counts end to end. The first and last step may reach past them."""
        same = [one for one in self.counts if _counts_the_same(filter_of(one), wanted)]
        edges, step = self.edges, self.edges[1] - self.edges[0]
        lines, used, spread_from = np.zeros(len(edges) - 1), list[StoredAnswer](), 0
        reached = edges[0]
        while reached < edges[-1]:
            ahead = [one for one in same if span_of(one).end > reached]
            fitting = [one for one in ahead if span_of(one).start <= reached]
            if not (fitting or used):
                fitting = [one for one in ahead if span_of(one).start < reached + step]
            if not fitting:
                break
            best = min(fitting, key=lambda a: (not a.whole, step % a.ask.step > 0, -a.ask.span[1]))
            cuts = np.clip(edges, max(reached, span_of(best).start), span_of(best).end)
            part = np.diff(_running_total(best, wanted.services[0], cuts))
            if part.any() and (cuts % best.ask.step).any():
                spread_from = max(spread_from, best.ask.step)
            lines += part
            used.append(best)
            reached = span_of(best).end
        return LineTally(lines, tuple(used), spread_from) if reached > edges[-2] else None

    @property
    def _span(self) -> Span:
        return Span(self.edges[0], self.edges[-1])

    def _from_lines(self, wanted: LineFilter) -> LineTally | None:
        if self.pool.whole_until(wanted, self._span.start) < self._span.end:
            return None
        return LineTally(self._binned(self.pool.lines(wanted, self._span)))

    def _binned(self, lines: list[LogLine]) -> Floats:
        return np.histogram([line.time for line in lines], self.edges)[0].astype(float)

    def _estimated(self, wanted: LineFilter) -> LineTally | None:
        """The narrowest count that takes in the wanted lines, times their share of its samples."""
        seen = self.pool.lines(wanted, Span(-np.inf, np.inf))
        wider = []
        for one in dict.fromkeys(map(filter_of, self.counts)):
            own = replace(one, services=wanted.services)
            certain = includes(own, wanted)
            # Two wordings of one pattern pass the same lines, on the day before too.
            likely = wanted.contains and seen and all(passes(line, own) for line in seen)
            if (certain or likely) and (tally := self.rebinned(own)):
                if certain and not tally.lines.any():
                    return tally
                wider.append((own, tally))
        if not wider:
            return None
        base, tally = min(wider, key=lambda pair: pair[1].lines.sum())
        lines = np.maximum(tally.lines * self._shares(wanted, base), self._binned(seen))
        return replace(tally, lines=lines, estimated=True, unfounded=not seen)

    def _shares(self, wanted: LineFilter, base: LineFilter) -> Floats:
        starts = self.edges[:-1]
        sampled, matched = np.zeros(len(starts)), np.zeros(len(starts))
        everywhere: list[bool] = []
        for batch in self.pool.samples_of(base):
            own = [passes(line, wanted) for line in batch.lines if passes(line, base)]
            everywhere += own
            inside = (self.edges[1:] > batch.span.start) & (starts < batch.span.end)
            sampled[inside] += len(own)
            matched[inside] += sum(own)
        overall = sum(everywhere) / max(1, len(everywhere))
        return np.where(sampled > 0, matched / np.maximum(1, sampled), overall)


def _counts_the_same(recorded: LineFilter, wanted: LineFilter) -> bool:
    return includes(recorded, wanted) and includes(
        wanted, replace(recorded, services=wanted.services)
    )


def _running_total(answer: StoredAnswer, service: str, times: Floats) -> Floats:
    if not (steps := sorted(answer.counts.get(service, ()))):
        return np.zeros(len(times))
    starts, lines = np.array(steps, dtype=float).T
    after = np.cumsum(lines)
    knots = np.column_stack([starts, starts + answer.ask.step]).ravel()
    totals: Floats = np.interp(times, knots, np.column_stack([after - lines, after]).ravel())
    return totals
