"""Reads every feed, merges what they saw, and states each change as evidence."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, Field

from opsagent.plugin import (
    Assignment,
    Change,
    ChangeKind,
    Check,
    Context,
    Evidence,
    Feed,
    Finding,
    Host,
    Lead,
    OfService,
    Scope,
    ServiceNames,
    Signal,
    SourceError,
    Span,
    Status,
    Subject,
    Tool,
    ToolRefusedError,
    ToolResult,
    Unit,
    Wanted,
    attempt,
    counted,
    one_line,
    side_by_side,
)
from opsagent_changes.feeds import is_remedy
from opsagent_changes.model import ChangeRecord

_MAX_VERSION_LENGTH, _MAX_DESCRIPTION_LENGTH, _SHORT_COMMIT = 60, 100, 10

# A pipeline notes a release, its pods roll, and they report their version: this far apart at most.
_ROLLOUT_SECONDS = 15 * 60
# Closer than this, two witnesses mean one change even if they call it by different names.
_AT_ONCE_SECONDS = 5 * 60
_ROLLOUTS = (ChangeKind.RELEASE, ChangeKind.CONFIGURATION)
_MIN_COMMIT_LENGTH = 7

# Trouble may begin with the baseline, and its trigger some time before that.
_LEAD_SECONDS = 30 * 60

_HOUR = 3600


def change_fact(record: ChangeRecord, scope: Scope) -> Evidence:
    version, previous = (
        one_line(text, _MAX_VERSION_LENGTH) if text else None
        for text in (record.version, record.previous)
    )
    change = Change(
        kind=record.kind or ChangeKind.RELEASE,
        version=version,
        previous=previous,
        commit=one_line(record.commit)[:_SHORT_COMMIT] if record.commit else None,
        remedy=record.remedy or is_remedy(record.description, record.version),
    )
    when = scope.clock(record.time)
    statement = f"{change.described} at {when}"
    if change.kind is ChangeKind.COMMIT:
        statement += ", not known to be deployed"
    if record.description:
        statement += f": {one_line(record.description, _MAX_DESCRIPTION_LENGTH)}"
    fact = _fact(record.service, record, f"{change.name} at {when}", statement)
    return fact.model_copy(update={"onset": record.time, "blur": record.blur, "change": change})


def no_release_fact(service: str, watch: ChangeRecord, since: float, scope: Scope) -> Evidence:
    return _fact(service, watch, "releases", f"no release seen since {scope.clock(since)}")


def _fact(service: str, record: ChangeRecord, measure: str, statement: str) -> Evidence:
    return Evidence(
        service=service,
        labels={"namespace": record.namespace} if record.namespace else {},
        signal=Signal.CHANGE,
        measure=measure,
        statement=statement,
        before=None,
        during=None,
        unit=Unit.COUNT,
        abnormal=False,
        query=record.query,
    )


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


Feeds = Sequence[Feed[ChangeRecord]]


class FoundChanges(NamedTuple):
    changes: list[ChangeRecord]
    watches: list[ChangeRecord]  # none where a feed failed, which might have shown a release
    ownerless: int


def swept_span(scope: Scope) -> Span:
    return Span(min(scope.baseline_start, scope.start - _LEAD_SECONDS) - _LEAD_SECONDS, scope.end)


def sweep(host: Host, assignment: Assignment) -> Finding:
    scope, names, context = assignment.scope, assignment.names, assignment.context
    span = swept_span(scope)
    changes, watches, ownerless = find(host, span, names, context)
    if ownerless:
        context.note_gap(f"Left out {counted(ownerless, 'change')} that named no known service.")
    watched = {
        service: watch
        for watch in watches
        for service in ([watch.service] if watch.service else names.known)
    }
    for change in changes:
        if change.kind is ChangeKind.RELEASE:
            for service in names.resolve(change.service):
                watched.pop(service, None)
    facts = [change_fact(change, scope) for change in changes]
    facts += [no_release_fact(name, watch, span.start, scope) for name, watch in watched.items()]
    return Finding(evidence=tuple(facts), has_data=False, changes_since=span.start)


def find(host: Host, span: Span, names: ServiceNames, context: Context) -> FoundChanges:
    answers = _read(host.feeds, Wanted(span), context)
    records = [record for answer in answers for record in answer or ()]
    changes = [record for record in records if record.kind]
    owned = [[_placed(one, host) for one in _owned(record, names)] for record in changes]
    watches = [] if None in answers else [record for record in records if not record.kind]
    ownerless = sum(
        not own and record.kind is not ChangeKind.COMMIT
        for record, own in zip(changes, owned, strict=True)
    )
    return FoundChanges(merged(record for own in owned for record in own), watches, ownerless)


def _read(feeds: Feeds, wanted: Wanted, context: Context) -> list[Sequence[ChangeRecord] | None]:
    if len(feeds) == 1:
        return [feeds[0].read(wanted, context)]

    def read(feed: Feed[ChangeRecord]) -> Sequence[ChangeRecord] | None:
        return attempt("look for changes", lambda hurried: feed.read(wanted, hurried), context)

    answers = side_by_side(read, feeds, len(feeds))
    if all(answer is None for answer in answers):
        raise SourceError(" ".join(gap.text for gap in context.gaps if gap.partial))
    return answers


def _owned(record: ChangeRecord, names: ServiceNames) -> Iterator[ChangeRecord]:
    """A name that could mean either of two namesakes stays as it was written."""
    if record.service:
        found = names.resolve(record.service)
        services = _in_namespace(found, record.namespace)
        services = services if len(services) == 1 else [record.service]
    else:
        found = [service for hint in record.hints for service in _named_by(hint, names)]
        if not found and record.kind is not ChangeKind.COMMIT:
            # "Deploy checkout: retry calls to payment" is no change to payment.
            first = names.named_in(record.description, plurals=False)[:1]
            found = [one for name in first for one in names.resolve(name.rpartition("/")[2])]
        services = _in_namespace(found, record.namespace)
    for service in dict.fromkeys(services):
        yield record.model_copy(update={"service": service})


def _placed(record: ChangeRecord, host: Host) -> ChangeRecord:
    """A release to staging is not production's, even where the run sees only production."""
    if not record.namespace or host.namespace_of(record.service) in (None, record.namespace):
        return record
    name = record.service.rpartition("/")[2]
    return record.model_copy(update={"service": f"{record.namespace}/{name}"})


def _in_namespace(services: list[str], namespace: str) -> list[str]:
    """The run writes namesakes as shop/checkout and staging/checkout."""
    return [one for one in services if namespace in one.split("/")[:-1]] or services


def _named_by(hint: str, names: ServiceNames) -> list[str]:
    """A tag names a service as a whole; a path by its first part that does."""
    return next(filter(None, map(names.resolve, [hint, *hint.split("/")])), [])


class Earlier(OfService):
    # A report gives times by the day of the week, so they must stay within one.
    hours: int = Field(default=24, ge=1, le=120)


class OfCommit(BaseModel):
    commit: str = Field(min_length=4)


def tools(host: Host, lead: Lead) -> list[Tool]:
    def earlier_changes(asked: Earlier) -> ToolResult:
        service, end = lead.service(asked.service), swept_span(lead.scope).start
        found = find(host, Span(end - asked.hours * _HOUR, end), lead.names, lead.context)
        own = [one for one in found.changes if service in lead.names.resolve(one.service)]
        return ToolResult([change_fact(one, lead.scope) for one in reversed(own)])

    def commit_files(asked: OfCommit) -> ToolResult:
        found = find(host, swept_span(lead.scope), lead.names, lead.context)
        own = [one for one in found.changes if (one.commit or "").startswith(asked.commit)]
        if not (files := dict.fromkeys(path for one in own for path in one.files)):
            raise ToolRefusedError("No files are known for that commit.", "Use the evidence.")
        return ToolResult(remarks=[f"touched {one_line(path, 200)}" for path in files])

    return [
        Tool(
            "earlier_changes",
            "A service's changes in the hours before those shown, newest first.",
            Earlier,
            earlier_changes,
        ),
        Tool(
            "commit_files",
            "The files that a commit in the evidence touched.",
            OfCommit,
            commit_files,
        ),
    ]


def check(feed: Feed[ChangeRecord], scope: Scope, context: Context) -> Check:
    span = swept_span(scope)
    try:
        records = feed.read(Wanted(span), context)
    except SourceError as error:
        return Check.of_error(Subject.AGENTS, error)
    since = scope.clock(span.start)
    if not records:
        text = f"{feed.name} shows no changes since {since}, and may not record releases."
        return Check(
            Subject.AGENTS, Status.NOTE, text, "opsagent's docs/changes.md says what is read."
        )
    changes = counted(len(merged(record for record in records if record.kind)), "change")
    return Check(Subject.AGENTS, Status.OK, f"{feed.name} shows {changes} since {since}.")
