"""Chooses a few short texts that let Loki pass over ordinary lines quickly.

Loki looks for each text of a filter in turn, so a hundred failure words cost a hundred passes over
each line that has none. Each word contains one of the texts chosen here, so no line is lost. A
sample of the server's lines only decides which choice is quick.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

# Costs are counted in passes over a line. Go stops at each byte that could start the text.
_COST_OF_A_STOP = 0.4
_MAX_TEXT_LENGTH = 6
_MAX_SAMPLE_LENGTH = 40_000


@lru_cache(maxsize=8)
def prefilter(words: tuple[str, ...], sample: tuple[str, ...]) -> tuple[str, ...]:
    """Return texts of which each word contains one, or none if they would not save time."""
    ordinary = [line for line in sample if not any(word in line for word in words)]
    if not (text := "\n".join(ordinary)[:_MAX_SAMPLE_LENGTH]):
        return ()
    lines = text.count("\n") + 1
    stops = {first: text.count(first) / lines for first in {*"".join(words)}}

    def passes(texts: Sequence[str]) -> float:
        return sum(1 + _COST_OF_A_STOP * stops[each[0]] for each in texts)

    covered = defaultdict(set)
    for word in words:
        for start in range(len(word)):
            for end in range(start + 1, min(len(word), start + _MAX_TEXT_LENGTH) + 1):
                covered[word[start:end]].add(word)
        covered[word].add(word)
    # An ordinary line that gets through costs the whole search as well.
    whole = passes(words)
    costs = {part: passes([part]) + whole * text.count(part) / lines for part in covered}
    chosen, left = [], set(words)
    while left:
        useful = {part: len(within & left) for part, within in covered.items() if within & left}
        # Of equally cheap texts, the longest is the least likely to be in other lines.
        best = min(useful, key=lambda part: (costs[part] / useful[part], -len(part), part))
        chosen.append(best)
        left -= covered[best]
        covered = defaultdict(set, {part: covered[part] for part in useful})
    return tuple(chosen) if sum(map(costs.__getitem__, chosen)) < whole else ()
