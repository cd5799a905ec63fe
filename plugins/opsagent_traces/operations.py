"""Replaces the ids inside span names, so that requests to one operation can be compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from opsagent_traces.model import Trace

_ID = "{id}"
_OBVIOUS_ID = re.compile(
    r"(?<=/)(?:\d+|(?=[^/]*\d)[0-9a-fA-F-]{16,})(?=[/?]|$)"
    r"|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
)
# Names are split twice: into words for `job-qwerty`, then into segments for `/posts/a-long-title`.
_SPLITTERS = (re.compile(r"(\{id\}|[^\W_]+)"), re.compile(r"([^\s/?&=,()'\"]+)"))
_RUN_OF_IDS = re.compile(r"\{id\}(?:[-_.@+%]+\{id\})+")
_MAX_RARE_TRACES = 4  # a word in so few traces has no baseline of its own
_MIN_IDS = 8
_MIN_SAME_LENGTH_IDS, _MIN_ID_LENGTH = 12, 4
_MIN_MINORITY_IDS = 30  # beside common words, fewer rare ones may be rare operations


def without_ids(traces: Sequence[Trace]) -> list[Trace]:
    """Return the traces with `{id}` for each id, known by its look or by how its place varies."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for trace in traces:
        for service, name in {(span.service, span.operation) for span in trace.spans}:
            counts[service][name] += 1
    renamed = {
        (service, name): template
        for service, names in counts.items()
        for name, template in templates(names).items()
        if template != name
    }
    return [_renamed(trace, renamed) for trace in traces] if renamed else list(traces)


def templates(counts: Mapping[str, int]) -> dict[str, str]:
    """Return a template for each of one service's span names, given how many traces have each."""
    result = {name: _OBVIOUS_ID.sub(_ID, name) for name in counts}
    for splitter in _SPLITTERS:
        pieces = {name: splitter.split(template) for name, template in result.items()}
        _replace_variables([(pieces[name], count) for name, count in counts.items()])
        result = {name: _RUN_OF_IDS.sub(_ID, "".join(parts)) for name, parts in pieces.items()}
    return result


def _replace_variables(names: list[tuple[list[str], int]]) -> None:
    """Go from left to right, and compare the words that follow the same beginning.

    Each name is a list in which separators and words alternate.
    """
    pending = [(1, names)]
    while pending:
        at, group = pending.pop()
        if len(group := [name for name in group if at < len(name[0])]) < _MIN_IDS:
            continue
        words: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for parts, count in group:
            words[parts[at - 1]][parts[at]] += count
        ids = {separator: _ids_among(following) for separator, following in words.items()}
        branches = defaultdict(list)
        for parts, count in group:
            if parts[at] in ids[parts[at - 1]]:
                parts[at] = _ID
            branches[parts[at - 1], parts[at]].append((parts, count))
        pending += [(at + 2, branch) for branch in branches.values()]


def _ids_among(words: Counter[str]) -> set[str]:
    """Return the words that are ids: many that are seldom seen, or many of a single length."""
    ids = set()
    length, alike = Counter(map(len, words)).most_common(1)[0]
    if length >= _MIN_ID_LENGTH and alike >= max(_MIN_SAME_LENGTH_IDS, 0.8 * len(words)):
        ids = {word for word in words if len(word) == length}
    rare = {word for word, count in words.items() if count <= _MAX_RARE_TRACES}
    are_most = 2 * _total(words, rare | {_ID}) >= words.total()
    return ids | rare if len(rare) >= (_MIN_IDS if are_most else _MIN_MINORITY_IDS) else ids


def _total(words: Counter[str], chosen: Iterable[str]) -> int:
    return sum(words[word] for word in chosen)


def _renamed(trace: Trace, renamed: Mapping[tuple[str, str], str]) -> Trace:
    spans = tuple(
        span._replace(operation=name)
        if (name := renamed.get((span.service, span.operation)))
        else span
        for span in trace.spans
    )
    return trace.model_copy(update={"spans": spans})
