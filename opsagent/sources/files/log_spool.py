"""Holds parsed log entries in arrays, so that no file is parsed twice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opsagent.analysis.logs.access import AccessLayout, learn_access_layout
from opsagent.analysis.logs.layouts import LevelLayout, learn_level_layout
from opsagent.analysis.logs.levels import RULES, is_kind
from opsagent.domain.logs import LineKind
from opsagent.sources.files.input import Slot, SpillBuffer, check_series
from opsagent.sources.files.services import Owner
from opsagent.util.units import Span

# Each kind includes the next, so a line matches every kind up to its own grade.
GRADES = {LineKind.ALL: 0, LineKind.FAILURE: 1, LineKind.TROUBLE: 2, LineKind.ERROR: 3}
_HINT_BYTES, _PAIRS_PER_PASS = 8, 1 << 15

_ROW = np.dtype(
    [
        ("time", "f8"),
        ("origin", "u4"),
        ("end", "u4"),
        ("grade", "u1"),
        ("status", "u1"),
        ("duration", "f4"),
    ]
)
_CHUNK_BYTES = 2_000_000
_ENTRY_OVERHEAD_BYTES = 100

_LINES_TO_LEARN = 30
_MAX_DURATION = 1e15

Entry = tuple[float, int, str]  # the time, the origin's number, the text


class Origin(NamedTuple):
    owner: Owner
    stream: str  # tells replicas apart


@dataclass
class _Layouts:
    """What has been learnt about the lines of one origin."""

    level: LevelLayout | None = None
    access: AccessLayout | None = None
    lines: int = 0
    next_try: int = 0  # in lines; a log may begin with other lines than it goes on with

    def learn(self, texts: Sequence[str]) -> None:
        sample = texts[:: 1 + len(texts) // _LINES_TO_LEARN]
        self.level = self.level or learn_level_layout(sample)
        self.access = self.access or learn_access_layout(sample)
        self.next_try = 3 * self.lines


class Chunk:
    """About 2 MB of entries. Their text is loaded only when it is needed."""

    def __init__(self, buffer: SpillBuffer, span: Span, rows: Slot, text: Slot) -> None:
        self.span = span
        self.rows = np.frombuffer(buffer.get(rows), _ROW)
        self._buffer, self._text = buffer, text

    @cached_property
    def _joined(self) -> bytes:
        return self._buffer.get(self._text)

    def _bounds(self, indices: NDArray[np.intp]) -> Iterator[tuple[int, int]]:
        ends = self.rows["end"]
        starts = np.where(indices > 0, ends[indices - 1] + 1, 0)
        return zip(starts.tolist(), ends[indices].tolist(), strict=True)

    def containing(self, text: str, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        needle = text.encode(errors="surrogatepass")
        if not len(indices) or needle not in self._joined:
            return indices[:0]
        find = self._joined.find
        return indices[[find(needle, start, end) >= 0 for start, end in self._bounds(indices)]]

    def texts(self, indices: NDArray[np.intp]) -> list[str]:
        return [self._joined[a:b].decode(errors="surrogatepass") for a, b in self._bounds(indices)]


class Spool:
    """Stores the log entries of all files in chunks."""

    def __init__(self) -> None:
        self.origins: dict[Origin, int] = {}
        self.entries = 0
        self._buffer = SpillBuffer()
        self._index: list[tuple[Span, Slot, Slot]] = []
        self._pending: list[Entry] = []
        self._pending_bytes = 0
        self._layouts: defaultdict[int, _Layouts] = defaultdict(_Layouts)
        self._first, self._last = np.empty(0), np.empty(0)  # by origin

    @property
    def added(self) -> int:
        return self.entries + len(self._pending)

    def number_of(self, origin: Origin, file_name: str) -> int:
        check_series(len(self.origins), file_name)
        return self.origins.setdefault(origin, len(self.origins))

    def add(self, time: float, origin: int, text: str) -> None:
        self.extend([(time, origin, text)])

    def extend(self, entries: Iterable[Entry]) -> None:
        size = self._pending_bytes
        for entry in entries:
            self._pending.append(entry)
            size += len(entry[2]) + _ENTRY_OVERHEAD_BYTES
            if size > _CHUNK_BYTES:
                self.flush()
                size = 0
        self._pending_bytes = size

    def flush(self) -> None:
        if not self._pending:
            return
        texts = [entry[2] for entry in self._pending]
        times = np.array([entry[0] for entry in self._pending])
        origins = np.array([entry[1] for entry in self._pending])
        rows = np.zeros(len(texts), _ROW)
        self._apply_layouts(texts, origins, rows)
        joined = "\n".join(texts).encode(errors="surrogatepass")
        sized = texts if joined.isascii() else [t.encode(errors="surrogatepass") for t in texts]
        ends = np.cumsum(np.fromiter(map(len, sized), np.intp) + 1) - 1
        rows["time"], rows["origin"], rows["end"] = times, origins, ends
        rows["grade"] = _grade_lines(texts, joined, ends)
        span = Span(float(times.min()), float(times.max()))
        self._index.append((span, self._buffer.put(rows.tobytes()), self._buffer.put(joined)))
        new = np.full(len(self.origins) - len(self._first), np.inf)
        self._first, self._last = np.append(self._first, new), np.append(self._last, -new)
        np.minimum.at(self._first, origins, times)
        np.maximum.at(self._last, origins, times)
        self.entries += len(texts)
        self._pending, self._pending_bytes = [], 0

    def access_layout(self, origin: int) -> AccessLayout | None:
        return self._layouts[origin].access if origin in self._layouts else None

    def _apply_layouts(
        self, texts: list[str], origins: NDArray[np.intp], rows: NDArray[Any]
    ) -> None:
        """Put learnt levels before the texts, and each request's status and duration in its row."""
        order = np.argsort(origins, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(origins[order])) + 1):
            layouts = self._layouts[int(origins[indices[0]])]
            layouts.lines += len(indices)
            if not (layouts.level or layouts.access or layouts.lines >= layouts.next_try):
                continue
            own = [texts[index] for index in indices.tolist()]
            if layouts.lines >= layouts.next_try:
                layouts.learn(own)
            if layouts.access:
                rows["status"][indices] = statuses = layouts.access.statuses(own)
                durations = layouts.access.durations(list(compress(own, statuses)))
                requests = indices[np.flatnonzero(statuses)]
                rows["duration"][requests] = np.minimum(durations, _MAX_DURATION)
            prefixed = layouts.level.with_prefixes(own) if layouts.level else ()
            for index, text in zip(indices.tolist(), prefixed, strict=False):
                texts[index] = text

    def spans(self) -> Iterator[tuple[Owner, Span]]:
        for origin, first, last in zip(self.origins, self._first, self._last, strict=False):
            if first <= last:
                yield origin.owner, Span(float(first), float(last))

    def chunks(self, span: Span) -> Iterator[Chunk]:
        for extent, rows, text in self._index:
            if extent.overlaps(span):
                yield Chunk(self._buffer, extent, rows, text)


def _grade_lines(texts: Sequence[str], joined: bytes, ends: NDArray[np.intp]) -> NDArray[np.uint8]:
    """Grade each line. For speed, only lines that contain a hint go through the level rules."""
    grades = np.zeros(len(texts), np.uint8)
    for index in np.unique(np.searchsorted(ends, _hint_positions(joined))).tolist():
        if is_kind(texts[index], LineKind.TROUBLE):
            grades[index] = 2 + is_kind(texts[index], LineKind.ERROR)
        else:
            grades[index] = is_kind(texts[index], LineKind.FAILURE)
    return grades


def _hint_positions(joined: bytes) -> NDArray[np.intp]:
    """Find all hints in one pass, by their first two bytes and then by their first eight."""
    openings, by_length = _hints()
    padded = joined + bytes(_HINT_BYTES)
    pairs = np.ndarray(len(joined), "<u2", padded, strides=(1,))
    # In pieces, as numpy widens each index to eight bytes.
    pieces = [
        openings.take(pairs[at : at + _PAIRS_PER_PASS])
        for at in range(0, len(pairs) + 1, _PAIRS_PER_PASS)
    ]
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
        start = hint.encode()[:_HINT_BYTES]
        openings[int.from_bytes(start[:2], "little")] = True
        by_length.setdefault(len(start), set()).add(int.from_bytes(start, "little"))
    return openings, by_length
