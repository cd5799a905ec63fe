"""Reads every feed, and gives each change once, under the run's name for its service."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsagent.plugin import (
    Assignment,
    ChangeKind,
    Context,
    Feed,
    Finding,
    Host,
    Scope,
    ServiceNames,
    SourceError,
    Span,
    Wanted,
    attempt,
    counted,
    side_by_side,
)
from opsagent_changes.facts import change_fact, no_release_fact
from opsagent_changes.merging import merged
from opsagent_changes.record import ChangeRecord

Feeds = Sequence[Feed[ChangeRecord]]
# Trouble may begin with the baseline, and its trigger some time before that.
_LEAD_SECONDS = 30 * 60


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
