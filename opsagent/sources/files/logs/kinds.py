"""Tells the kind of many lines at once."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from opsagent.analysis.logs.levels import RULES, is_kind
from opsagent.domain.logs import LineKind

# Each kind takes in the next, so a line is of each kind up to its own grade.
GRADES = {LineKind.ALL: 0, LineKind.FAILURE: 1, LineKind.TROUBLE: 2, LineKind.ERROR: 3}
_WIDTH, _PIECE = 8, 1 << 15


def grades(texts: Sequence[str], joined: bytes, ends: NDArray[np.intp]) -> NDArray[np.uint8]:
    """The level rules decide, but only lines that hold one of their hints are put to them."""
    found = np.zeros(len(texts), np.uint8)
    for index in np.unique(np.searchsorted(ends, _hint_positions(joined))).tolist():
        if is_kind(texts[index], LineKind.TROUBLE):
            found[index] = 2 + is_kind(texts[index], LineKind.ERROR)
        else:
            found[index] = is_kind(texts[index], LineKind.FAILURE)
    return found


def _hint_positions(joined: bytes) -> NDArray[np.intp]:
    """One pass for all hints: by their first two bytes, then by their first eight."""
    openings, by_length = _hints()
    padded = joined + bytes(_WIDTH)
    pairs = np.ndarray(len(joined), "<u2", padded, strides=(1,))
    # In pieces, as numpy widens each index to eight bytes.
    pieces = [openings.take(pairs[at : at + _PIECE]) for at in range(0, len(pairs) + 1, _PIECE)]
    positions = np.flatnonzero(np.concatenate(pieces))
    words = np.ndarray(len(joined), "<u8", padded, strides=(1,))[positions]
    hit = np.zeros(len(positions), bool)
    for length, hints in by_length.items():
        cut = words & np.uint64(256**length - 1)
        for hint in hints:
            hit |= cut == np.uint64(hint)
    return positions[hit]


@cache
def _hints() -> tuple[NDArray[np.bool_], dict[int, set[int]]]:
    openings = np.zeros(1 << 16, bool)
    by_length: dict[int, set[int]] = {}
    for hint in (*RULES[LineKind.TROUBLE].hints, *RULES[LineKind.FAILURE].hints):
        start = hint.encode()[:_WIDTH]
        openings[int.from_bytes(start[:2], "little")] = True
        by_length.setdefault(len(start), set()).add(int.from_bytes(start, "little"))
    return openings, by_length
