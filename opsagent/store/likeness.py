"""Which past incidents are like this one."""

from collections.abc import Iterable

from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.store.entry import LOG_SIGN, HistoryEntry
from opsagent.util.units import MINUTE

# Runs see only their own windows, so trouble with a shorter pause than this counts as one.
_PAUSE = 30 * MINUTE
# Errors and latency rise in most incidents; it takes a third signal for a likeness to tell.
_MIN_SIGNALS, _MIN_SHARE = 3, 2 / 3


def similar(this: HistoryEntry, past: Iterable[HistoryEntry], most: int) -> list[HistoryEntry]:
    """Resolved ones first, then the most alike. Equals keep their order."""
    if this.verdict == Verdict.HEALTHY or not this.service:
        return []
    signs = _signs(this)
    scored = [
        (score, one)
        for one in past
        if one.verdict != Verdict.HEALTHY
        and not _coincide(this, one)
        and (score := _likeness(this, signs, one))
    ]
    scored.sort(key=lambda pair: (pair[1].resolved is None, -pair[0]))
    return distinct((one for _, one in scored), most)


def distinct(ranked: Iterable[HistoryEntry], most: int) -> list[HistoryEntry]:
    """Of several runs about one incident, only the first, unless another has a resolution."""
    kept: list[HistoryEntry] = []
    for one in ranked:
        if len(kept) >= most:
            break
        repeats = any(one.service == other.service and _coincide(one, other) for other in kept)
        if one.resolved is not None or not repeats:
            kept.append(one)
    return kept


def _coincide(one: HistoryEntry, other: HistoryEntry) -> bool:
    return one.began <= other.ended + _PAUSE and other.began <= one.ended + _PAUSE


def _signs(entry: HistoryEntry) -> set[str]:
    return set(entry.signs.split("\n")) - {""}


def _likeness(this: HistoryEntry, signs: set[str], other: HistoryEntry) -> float:
    theirs = _signs(other)
    shared = signs & theirs
    share = len(shared) / max(1, len(signs | theirs))
    like_evidence = any(sign.startswith(LOG_SIGN) for sign in shared) or (
        len(shared) >= _MIN_SIGNALS and share >= _MIN_SHARE
    )
    same_kind = this.kind == other.kind != Kind.UNKNOWN
    matches = (this.service == other.service) + same_kind + like_evidence
    return matches + share if matches else 0
