"""An even sample from a server that gives the newest traces, or any that it comes to first."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from opsagent.plugin import Span
from opsagent_traces.readers.ids import lot
from opsagent_traces.trace import Trace

MAX_SEARCHES, MAX_SLICES = 36, 12  # in one round
_FULL_ENOUGH = 0.8  # of the limit; a second round would add little


class TraceSearch(NamedTuple):
    services: tuple[str, ...]  # any of them; empty means all
    span: Span
    limit: int
    options: Mapping[str, str]


class Hit(NamedTuple):
    id: str
    time: float
    query: str
    trace: Trace | None = None  # None where it must still be fetched


class SearchResult(NamedTuple):
    hits: list[Hit]
    full: bool  # the server may have more


Ask = Callable[[Sequence[TraceSearch]], list[tuple[TraceSearch, SearchResult]]]


def sample(
    whole: TraceSearch, targets: Sequence[tuple[str, ...]], ask: Ask, most_slices: int = MAX_SLICES
) -> list[Hit]:
    """As many from each target in each slice of time. Any first few are an even sample too."""
    if not targets:
        return []
    slices = max(1, min(most_slices, MAX_SEARCHES // len(targets), whole.limit))
    each = math.ceil(whole.limit / (slices * len(targets)))
    searches = [
        TraceSearch(target, part, each, whole.options)
        for part in _sliced(whole.span, slices)
        for target in targets
    ]
    # In no order of time, so that a read that is cut short still covers the span.
    searches.sort(key=lambda search: lot(f"{search.services}{search.span.start}"))
    answers = ask(searches)
    groups = {search[:2]: _own(search, found) for search, found in answers}
    count = len(_in_turns(groups.values()))
    full = [search for search, found in answers if found.full]
    if full and count < _FULL_ENOUGH * whole.limit:  # traces come in bursts, or by one target
        more = each + math.ceil((whole.limit - count) / len(full))
        again = ask([search._replace(limit=more) for search in full])
        groups |= {search[:2]: _own(search, found) for search, found in again}
    return _in_turns(groups.values())[: whole.limit]


def _sliced(span: Span, count: int) -> list[Span]:
    edges = [span.start + span.seconds * n / count for n in range(count)] + [span.end]
    return [Span(edges[n], edges[n + 1]) for n in range(count)]


def _own(search: TraceSearch, found: SearchResult) -> list[Hit]:
    """Servers add traces that only reach into the slice, which are the slow ones."""
    return [hit for hit in found.hits if search.span.start <= hit.time <= search.span.end]


def _in_turns(groups: Iterable[list[Hit]]) -> list[Hit]:
    turns = [
        (turn, lot(hit.id), hit)
        for group in groups
        for turn, hit in enumerate(sorted(group, key=lambda hit: lot(hit.id)))
    ]
    turns.sort(key=lambda entry: entry[:2])
    return list({hit.id: hit for _, _, hit in turns}.values())
