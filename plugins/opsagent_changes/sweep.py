"""Reads every feed, merges their records, and states each change as evidence.

No change is marked abnormal: only the diagnosis can tell whether it did harm.
"""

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
    listed,
    looked_up,
    one_line,
    side_by_side,
)
from opsagent_changes.feeds import is_remedy
from opsagent_changes.model import ChangeRecord

_MAX_VERSION_LENGTH, _MAX_DESCRIPTION_LENGTH, _SHORT_COMMIT_LENGTH = 60, 100, 10

# The longest time from a pipeline's note of a release until its pods report the new version.
_MAX_ROLLOUT_SECONDS = 15 * 60
# Closer than this, two witnesses report the same change even if their versions differ.
_SAME_CHANGE_SECONDS = 5 * 60
_ROLLOUT_KINDS = (ChangeKind.RELEASE, ChangeKind.CONFIGURATION)
_MIN_COMMIT_LENGTH = 7
_MAX_LISTED_FILES = 20

# Trouble may begin as early as the baseline, and its trigger some time before that.
_LEAD_SECONDS = 30 * 60

_HOUR = 3600


def sweep(host: Host, assignment: Assignment) -> Finding:
    """State each change as a fact, and "no release seen" for the other covered services."""
    scope, names, context = assignment.scope, assignment.names, assignment.context
    span = _swept_span(scope)
    changes, coverage, unassigned = _find_changes(host, span, names, context)
    if unassigned:
        context.note_gap(f"Left out {counted(unassigned, 'change')} that named no known service.")
    unreleased = {
        service: record
        for record in coverage
        for service in ([record.service] if record.service else names.known)
    }
    for change in changes:
        if change.kind is ChangeKind.RELEASE:
            for service in names.resolve(change.service):
                unreleased.pop(service, None)
    facts = [_change_fact(change, scope) for change in changes]
    for name, record in unreleased.items():
        facts.append(_no_release_fact(name, record, span.start, scope))
    return Finding(evidence=tuple(facts), has_data=False, changes_since=span.start)


class _EarlierChangesArguments(OfService):
    # A report gives times by the day of the week, so they must stay within one week.
    hours: int = Field(default=24, ge=1, le=120)


class _CommitFilesArguments(BaseModel):
    commit: str = Field(min_length=4)


def change_tools(host: Host, lead: Lead) -> list[Tool]:
    """Return the tools with which the model can look beyond the sweep."""

    def changes_in(span: Span) -> list[ChangeRecord]:
        return _find_changes(host, span, lead.names, lead.context).changes

    def earlier_changes(arguments: _EarlierChangesArguments) -> ToolResult:
        service, end = lead.service(arguments.service), _swept_span(lead.scope).start
        earlier = changes_in(Span(end - arguments.hours * _HOUR, end))
        changes = [change for change in earlier if service in lead.names.resolve(change.service)]
        facts = [_change_fact(change, lead.scope) for change in reversed(changes)]
        text = f"no change was found in the {arguments.hours:g} h before {lead.scope.clock(end)}"
        feeds = listed([feed.name for feed in host.feeds])
        return ToolResult(facts or [looked_up(service, "changes", text, feeds)])

    def commit_files(arguments: _CommitFilesArguments) -> ToolResult:
        swept, commit = changes_in(_swept_span(lead.scope)), arguments.commit
        changes = [change for change in swept if (change.commit or "").startswith(commit)]
        if not (files := dict.fromkeys(path for change in changes for path in change.files)):
            raise ToolRefusedError("No files are known for that commit.", "Use the evidence.")
        paths = listed([one_line(path, 200) for path in files], _MAX_LISTED_FILES)
        text = f"commit {changes[0].commit} touched {paths}"
        return ToolResult([looked_up(changes[0].service, "files", text, changes[0].query or "git")])

    return [
        Tool(
            "earlier_changes",
            "A service's changes in the hours before those shown, newest first.",
            _EarlierChangesArguments,
            earlier_changes,
        ),
        Tool(
            "commit_files",
            "The files that a commit in the evidence touched.",
            _CommitFilesArguments,
            commit_files,
        ),
    ]


def check_feed(feed: Feed[ChangeRecord], scope: Scope, context: Context) -> Check:
    """Return what `opsagent doctor` reports about one feed."""
    span = _swept_span(scope)
    try:
        records = feed.read(Wanted(span), context)
    except SourceError as error:
        return Check.of_error(Subject.AGENTS, error)
    since = scope.clock(span.start)
    if not records:
        text = f"{feed.name} shows no changes since {since}, and may not record releases."
        return Check(
            Subject.AGENTS,
            Status.NOTE,
            text,
            "opsagent's docs/reference/changes.md says what is read.",
        )
    changes = counted(len(merge_changes(record for record in records if record.kind)), "change")
    return Check(Subject.AGENTS, Status.OK, f"Found {changes} in {feed.name} since {since}.")


def _swept_span(scope: Scope) -> Span:
    return Span(min(scope.baseline_start, scope.start - _LEAD_SECONDS) - _LEAD_SECONDS, scope.end)


class _FoundChanges(NamedTuple):
    changes: list[ChangeRecord]
    coverage: list[ChangeRecord]  # empty if a feed failed, as it might have shown a release
    unassigned: int  # how many changes named no known service


def _find_changes(host: Host, span: Span, names: ServiceNames, context: Context) -> _FoundChanges:
    answers = _read_feeds(host.feeds, Wanted(span), context)
    records = [record for answer in answers for record in answer or ()]
    changes = [record for record in records if record.kind]
    assigned = [
        [_qualify_other_namespace(copy, host) for copy in _assign_to_services(record, names)]
        for record in changes
    ]
    coverage = [] if None in answers else [record for record in records if not record.kind]
    unassigned = sum(
        not copies and record.kind is not ChangeKind.COMMIT
        for record, copies in zip(changes, assigned, strict=True)
    )
    merged = merge_changes(record for copies in assigned for record in copies)
    return _FoundChanges(merged, coverage, unassigned)


def _read_feeds(
    feeds: Sequence[Feed[ChangeRecord]], wanted: Wanted, context: Context
) -> list[Sequence[ChangeRecord] | None]:
    """Return each feed's records, or None for a feed that failed. Raise if all fail."""
    if len(feeds) == 1:
        return [feeds[0].read(wanted, context)]

    def read(feed: Feed[ChangeRecord]) -> Sequence[ChangeRecord] | None:
        return attempt("look for changes", lambda bounded: feed.read(wanted, bounded), context)

    answers = side_by_side(read, feeds, len(feeds))
    if all(answer is None for answer in answers):
        raise SourceError(" ".join(gap.text for gap in context.gaps if gap.partial))
    return answers


def _assign_to_services(record: ChangeRecord, names: ServiceNames) -> Iterator[ChangeRecord]:
    """Yield a copy of the record for each service that it names. An ambiguous name is kept."""
    if record.service:
        matches = names.resolve(record.service)
        services = _in_namespace(matches, record.namespace)
        services = services if len(services) == 1 else [record.service]
    else:
        matches = [service for hint in record.hints for service in _services_in_hint(hint, names)]
        if not matches and record.kind is not ChangeKind.COMMIT:
            # "Deploy checkout: retry calls to payment" is no change to payment.
            first = names.named_in(record.description, plurals=False)[:1]
            matches = [match for name in first for match in names.resolve(name.rpartition("/")[2])]
        services = _in_namespace(matches, record.namespace)
    for service in dict.fromkeys(services):
        yield record.model_copy(update={"service": service})


def _qualify_other_namespace(record: ChangeRecord, host: Host) -> ChangeRecord:
    """Prefix a service in another namespace, so a staging release is not blamed in production."""
    if not record.namespace or host.namespace_of(record.service) in (None, record.namespace):
        return record
    name = record.service.rpartition("/")[2]
    return record.model_copy(update={"service": f"{record.namespace}/{name}"})


def _in_namespace(services: list[str], namespace: str) -> list[str]:
    """Keep the services in `namespace`, such as shop/checkout, or all if none is in it."""
    return [service for service in services if namespace in service.split("/")[:-1]] or services


def _services_in_hint(hint: str, names: ServiceNames) -> list[str]:
    """Resolve a tag as a whole, or a path by its first part that names a service."""
    return next(filter(None, map(names.resolve, [hint, *hint.split("/")])), [])


def _change_fact(record: ChangeRecord, scope: Scope) -> Evidence:
    version, previous = (
        one_line(text, _MAX_VERSION_LENGTH) if text else None
        for text in (record.version, record.previous)
    )
    change = Change(
        kind=record.kind or ChangeKind.RELEASE,
        version=version,
        previous=previous,
        commit=one_line(record.commit)[:_SHORT_COMMIT_LENGTH] if record.commit else None,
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


def _no_release_fact(service: str, coverage: ChangeRecord, since: float, scope: Scope) -> Evidence:
    return _fact(service, coverage, "releases", f"no release seen since {scope.clock(since)}")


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


def merge_changes(records: Iterable[ChangeRecord]) -> list[ChangeRecord]:
    """Merge the records of each change into one, dated at its start. Return them oldest first."""
    by_service = defaultdict(list)
    for record in sorted(records, key=lambda record: record.time):
        by_service[record.service, record.namespace].append(record)
    # A feed that names no namespace means the only one that another feed names.
    for service, _ in [key for key in by_service if not key[1]]:
        if len(namespaced := [key for key in by_service if key[0] == service and key[1]]) == 1:
            by_service[namespaced[0]] += by_service.pop((service, ""))
    merged = (change for group in by_service.values() for change in _merge_service_changes(group))
    return sorted(merged, key=lambda change: change.time)


def _merge_service_changes(records: list[ChangeRecord]) -> Iterator[ChangeRecord]:
    """Merge one service's records, and fold commits and restarts into their rollouts."""
    merged: list[_MergedChange] = []
    for record in sorted(records, key=lambda record: record.time):
        last = next((entry for entry in reversed(merged) if _may_match(entry.change, record)), None)
        if last and _continues(last, record):
            last.change, last.latest = _combine(last.change, record), record.time
            last.witnesses.add(record.witness)
        else:
            merged.append(_MergedChange(record, {record.witness}, record.time))
    changes = [entry.change for entry in merged]
    rollouts = [change for change in changes if change.kind in _ROLLOUT_KINDS]
    commits = [change for change in changes if change.kind is ChangeKind.COMMIT]
    for change in changes:
        if change.kind in _ROLLOUT_KINDS:
            shipped = next((commit for commit in commits if _ships(change, commit)), None)
            yield _combine(change, shipped) if shipped else change
        elif not any(_is_part_of(change, rollout) for rollout in rollouts):
            yield change


def _may_match(first: ChangeRecord, second: ChangeRecord) -> bool:
    """Return whether the two records' kinds allow them to be the same change."""
    if first.kind is second.kind is ChangeKind.COMMIT:
        return _same_commit(first.commit, second.commit)
    both_rollouts = first.kind in _ROLLOUT_KINDS and second.kind in _ROLLOUT_KINDS
    return first.kind is second.kind or (both_rollouts and (first.vague or second.vague))


def _continues(merged: _MergedChange, record: ChangeRecord) -> bool:
    """Return whether `record` is another report of the merged change, and not a new one."""
    first, apart = merged.change, record.time - merged.latest
    if record.kind is ChangeKind.COMMIT:
        return True
    if record.kind is ChangeKind.RESTART:
        return apart <= _SAME_CHANGE_SECONDS
    if _same_version(first.version, record.version) or _same_commit(first.commit, record.commit):
        return apart <= _MAX_ROLLOUT_SECONDS
    follows = _same_version(first.version, record.previous)
    if record.kind is ChangeKind.SCALING:
        return follows and _scales_up(first) == _scales_up(record) and apart <= _SAME_CHANGE_SECONDS
    rolls_back = _same_version(first.previous, record.version)
    if follows or rolls_back or record.witness in merged.witnesses:
        return False
    adds_version = first.vague and record.version
    return apart <= (_MAX_ROLLOUT_SECONDS if adds_version else _SAME_CHANGE_SECONDS)


def _combine(first: ChangeRecord, later: ChangeRecord) -> ChangeRecord:
    """Combine two records of one change, preferring the earlier unless its kind was a guess."""
    corrects = first.vague and not later.vague and later.kind in _ROLLOUT_KINDS
    best, other = (later, first) if corrects else (first, later)
    update: dict[str, object] = {
        name: getattr(best, name) or getattr(other, name)
        for name in ("version", "previous", "commit", "files", "namespace", "remedy")
    }
    # Drop a guessed description once the rollout's kind is known.
    guessed = other.vague and not best.vague
    update["description"] = best.description or ("" if guessed else other.description)
    if best.version and other.version and not _same_version(best.version, other.version):
        update["previous"] = best.previous  # the other uses a different versioning scheme
    if first.kind is ChangeKind.SCALING:
        update["version"] = later.version or first.version
    return best.model_copy(update={**update, "time": first.time, "blur": first.blur})


def _is_part_of(change: ChangeRecord, rollout: ChangeRecord) -> bool:
    if change.kind is ChangeKind.RESTART:
        return -_SAME_CHANGE_SECONDS <= change.time - rollout.time <= _MAX_ROLLOUT_SECONDS
    return change.kind is ChangeKind.COMMIT and _ships(rollout, change)


def _ships(rollout: ChangeRecord, commit: ChangeRecord) -> bool:
    """Return whether the rollout deployed this commit or tag."""
    short = (commit.commit or "")[:_MIN_COMMIT_LENGTH]
    in_version = len(short) == _MIN_COMMIT_LENGTH and short in (rollout.version or "")
    same_tag = _same_version(rollout.version, commit.version)
    return same_tag or _same_commit(rollout.commit, commit.commit) or in_version


def _same_version(first: str | None, second: str | None) -> bool:
    return bool(first and second and first.removeprefix("v") == second.removeprefix("v"))


def _same_commit(first: str | None, second: str | None) -> bool:
    return bool(first and second and (first.startswith(second) or second.startswith(first)))


def _scales_up(scaling: ChangeRecord) -> bool:
    old, new = scaling.previous or "", scaling.version or ""
    return (len(new), new) > (len(old), old)
