"""Publishes a report. Only a person's flag or the server's settings lead here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from opsagent.app.history import database
from opsagent.app.runtime import Runtime
from opsagent.domain.report import Report
from opsagent.errors import UsageError
from opsagent.publish.base import (
    MAX_PUBLISH_SECONDS,
    Destination,
    Publication,
    PublishError,
    PublishLock,
    cause_of,
    digest,
    publish_lock,
    subject_of,
)
from opsagent.publish.jira import Jira
from opsagent.publish.slack import Slack, Webhook
from opsagent.render.shared import as_json
from opsagent.store import incidents
from opsagent.store.database import StoreError
from opsagent.store.incidents import HistoryEntry
from opsagent.store.masked import masked_entry, masked_json
from opsagent.store.queue import Receipt, related_receipts
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line

_DESTINATIONS: dict[str, type[Destination[Any]]] = {
    "slack": Slack,
    "jira": Jira,
    "webhook": Webhook,
}


class Delivery(NamedTuple):
    message: str
    is_new: bool


def check_destinations(runtime: Runtime, wanted: Sequence[str]) -> None:
    """Raise `UsageError` if a destination lacks a setting. No server is asked."""
    for name in wanted:
        destination_of(runtime, name)


def only_destination(runtime: Runtime) -> str:
    """Return the name of the one destination that has an address."""
    names = [
        name for name, kind in _DESTINATIONS.items() if runtime.settings.table(name, kind.model).url
    ]
    if not names:
        raise UsageError(
            "No destination is set.",
            f"Set url under [slack], [jira] or [webhook] in {runtime.settings.file}.",
        )
    if len(names) > 1:
        choices = " or ".join(f"--to {name}" for name in names)
        raise UsageError("It is not clear where to publish.", f"Give {choices}, or several.")
    return names[0]


def destination_of(runtime: Runtime, name: str) -> Destination[Any]:
    if name not in _DESTINATIONS:
        raise UsageError(
            f"Cannot publish to {one_line(name, 40)!r}.", f"Try: {', '.join(_DESTINATIONS)}."
        )
    return _DESTINATIONS[name](runtime.settings, runtime.mask)


def publication_of(runtime: Runtime, report: Report, link: str | None = None) -> Publication:
    """Return what is to be sent, masked again, as the report may come from an older release."""
    entry, written = _entry_of(report), as_json(report)
    masked = masked_json(written, runtime.mask)
    return Publication(
        report if masked == written else Report.model_validate_json(masked),
        masked_entry(entry, runtime.mask).as_past() if entry else None,
        link,
        saved=Publication(report, entry.as_past() if entry else None),
    )


def _entry_of(report: Report) -> HistoryEntry | None:
    if not report.id:
        return None
    with database().reading() as connection:
        entry = incidents.entry_of(connection, report.id)
    # A report from another machine may bear the same id as one in this history.
    is_same = entry and (entry.question, entry.summary) == (report.question, report.summary)
    return entry if is_same else None


def is_published(runtime: Runtime, report: Report, name: str) -> bool:
    """Whether a receipt says so. If the store cannot be read, `publish_report` will say why."""
    destination = destination_of(runtime, name)
    with suppress(StoreError):
        receipt = Receipt(
            destination.target, destination.mark(publication_of(runtime, report)), subject=""
        )
        with database().reading() as connection:
            return any(
                stored.result is not None for stored in related_receipts(connection, receipt)
            )
    return False


def publish_report(runtime: Runtime, report: Report, name: str, *, again: bool = False) -> str:
    """Publish a report once, or `again`, and return a sentence that says what was done."""
    destination = destination_of(runtime, name)
    with _locked(runtime, destination, report, subject_of(report), None) as (
        publication,
        lock,
        deadline,
    ):
        return _deliver(destination, publication, lock, deadline, again).message


def publish_if_new(runtime: Runtime, report: Report, name: str, link: str | None) -> Delivery:
    """Publish unless the cause is already known there, as many alerts may lead to one cause.

    `link` leads to the report's page on the server.
    """
    destination = destination_of(runtime, name)
    with _locked(runtime, destination, report, cause_of(report), link) as (
        publication,
        lock,
        deadline,
    ):
        if lock.receipt.result is None and (why := destination.reason_to_skip(publication, lock)):
            return Delivery(f"Not sent to {destination.product}, as {why}.", is_new=False)
        return _deliver(destination, publication, lock, deadline, again=False)


@contextmanager
def _locked(
    runtime: Runtime, destination: Destination[Any], report: Report, subject: str, link: str | None
) -> Iterator[tuple[Publication, PublishLock, Deadline]]:
    deadline = Deadline(MAX_PUBLISH_SECONDS)
    try:
        publication = publication_of(runtime, report, link)
        blank = Receipt(
            destination.target,
            destination.mark(publication),
            _subject_in_sources(runtime, subject),
            report.onset,
        )
        with publish_lock(database(), blank, deadline) as lock:
            yield publication, lock, deadline
    except StoreError as error:
        problem = f"{error.problem} Without its receipts, nothing is sent to {destination.product}."
        raise PublishError(problem, error.fix, retryable=True) from None


def _deliver(
    destination: Destination[Any],
    publication: Publication,
    lock: PublishLock,
    deadline: Deadline,
    again: bool,
) -> Delivery:
    result, is_new = lock.receipt.result, False
    if again or result is None:
        result, is_new = destination.deliver(publication, lock, deadline, again)
        lock.settle(result)
    done = "Published" if is_new else "Already published"
    return Delivery(f"{done} to {destination.describe(result)}.", is_new)


def _subject_in_sources(runtime: Runtime, subject: str) -> str:
    """Add the sources to a subject, as the same trouble in other sources is another incident."""
    options, settings = runtime.options, runtime.settings
    sources = [settings.prometheus.address, settings.loki.address, *map(str, options.paths)]
    return digest(subject, runtime.context_name, sources, options.namespaces, options.labels)
