"""Makes one change of all that was seen of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opsagent.plugin import ChangeKind
from opsagent_changes.record import ChangeRecord

# A pipeline notes a release, its pods roll, and they report their version: this far apart at most.
_ROLLOUT_SECONDS = 15 * 60
# Closer than this, two witnesses mean one change even if they call it by different names.
_AT_ONCE_SECONDS = 5 * 60
_ROLLOUTS = (ChangeKind.RELEASE, ChangeKind.CONFIGURATION)
_MIN_COMMIT_LENGTH = 7


@dataclass
class _MergedChange:
    change: ChangeRecord
    witnesses: set[str]
    latest: float


def merged(records: Iterable[ChangeRecord]) -> list[ChangeRecord]:
    """In order of time, each dated at its start."""
    by_service = defaultdict(list)
    for record in sorted(records, key=lambda one: one.time):
        by_service[record.service, record.namespace].append(record)
    # A feed that names no namespace means the only one that another feed names.
    for service, _ in [key for key in by_service if not key[1]]:
        if len(homes := [key for key in by_service if key[0] == service and key[1]]) == 1:
            by_service[homes[0]] += by_service.pop((service, ""))
    found = (one for own in by_service.values() for one in _of_one_service(own))
    return sorted(found, key=lambda one: one.time)


def _of_one_service(records: list[ChangeRecord]) -> Iterator[ChangeRecord]:
    seen: list[_MergedChange] = []
    for record in sorted(records, key=lambda one: one.time):
        last = next((one for one in reversed(seen) if _alike(one.change, record)), None)
        if last and _continues(last, record):
            last.change, last.latest = _joined(last.change, record), record.time
            last.witnesses.add(record.witness)
        else:
            seen.append(_MergedChange(record, {record.witness}, record.time))
    changes = [one.change for one in seen]
    rollouts = [one for one in changes if one.kind in _ROLLOUTS]
    commits = [one for one in changes if one.kind is ChangeKind.COMMIT]
    for change in changes:
        if change.kind in _ROLLOUTS:
            shipped = next((one for one in commits if _ships(change, one)), None)
            yield _joined(change, shipped) if shipped else change
        elif not any(_is_part_of(change, rollout) for rollout in rollouts):
            yield change


def _alike(one: ChangeRecord, other: ChangeRecord) -> bool:
    if one.kind is other.kind is ChangeKind.COMMIT:
        return _same_commit(one.commit, other.commit)
    both_roll = one.kind in _ROLLOUTS and other.kind in _ROLLOUTS
    return one.kind is other.kind or (both_roll and (one.vague or other.vague))


def _continues(seen: _MergedChange, record: ChangeRecord) -> bool:
    first, apart = seen.change, record.time - seen.latest
    if record.kind is ChangeKind.COMMIT:
        return True
    if record.kind is ChangeKind.RESTART:
        return apart <= _AT_ONCE_SECONDS
    if _same(first.version, record.version) or _same_commit(first.commit, record.commit):
        return apart <= _ROLLOUT_SECONDS
    if record.kind is ChangeKind.SCALING:
        onward = _same(first.version, record.previous) and _grows(first) == _grows(record)
        return onward and apart <= _AT_ONCE_SECONDS
    follows = _same(first.version, record.previous) or _same(first.previous, record.version)
    if follows or record.witness in seen.witnesses:
        return False
    return apart <= (_ROLLOUT_SECONDS if first.vague and record.version else _AT_ONCE_SECONDS)


def _joined(first: ChangeRecord, later: ChangeRecord) -> ChangeRecord:
    corrects = first.vague and not later.vague and later.kind in _ROLLOUTS
    best, other = (later, first) if corrects else (first, later)
    update: dict[str, object] = {
        name: getattr(best, name) or getattr(other, name)
        for name in ("version", "previous", "commit", "files", "namespace", "remedy")
    }
    # What was guessed of a rollout no longer holds once it is known.
    guessed = other.vague and not best.vague
    update["description"] = best.description or ("" if guessed else other.description)
    if best.version and other.version and not _same(best.version, other.version):
        update["previous"] = best.previous  # the other's is in another scheme
    if first.kind is ChangeKind.SCALING:
        update["version"] = later.version or first.version
    return best.model_copy(update={**update, "time": first.time, "blur": first.blur})


def _is_part_of(change: ChangeRecord, rollout: ChangeRecord) -> bool:
    if change.kind is ChangeKind.RESTART:
        return -_AT_ONCE_SECONDS <= change.time - rollout.time <= _ROLLOUT_SECONDS
    return change.kind is ChangeKind.COMMIT and _ships(rollout, change)


def _ships(rollout: ChangeRecord, commit: ChangeRecord) -> bool:
    short = (commit.commit or "")[:_MIN_COMMIT_LENGTH]
    in_version = len(short) == _MIN_COMMIT_LENGTH and short in (rollout.version or "")
    same = _same(rollout.version, commit.version) or _same_commit(rollout.commit, commit.commit)
    return same or in_version


def _same(one: str | None, other: str | None) -> bool:
    return bool(one and other and one.removeprefix("v") == other.removeprefix("v"))


def _same_commit(one: str | None, other: str | None) -> bool:
    return bool(one and other and (one.startswith(other) or other.startswith(one)))


def _grows(scaling: ChangeRecord) -> bool:
    old, new = scaling.previous or "", scaling.version or ""
    return (len(new), new) > (len(old), old)
