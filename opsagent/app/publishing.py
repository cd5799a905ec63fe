"""Publishes a report. Only a person's flag or the server's settings lead here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from opsagent.app.history import context_of, database
from opsagent.app.runtime import Runtime
from opsagent.domain.report import Report
from opsagent.errors import UsageError
from opsagent.publish.base import (
    TOTAL_SECONDS,
    Destination,
    Publication,
    PublishError,
    PublishLock,
    cause_of,
    claimed,
    digest,
    subject_of,
)
from opsagent.publish.jira import Jira
from opsagent.publish.slack import Slack, Webhook
from opsagent.store import incidents
from opsagent.store.database import StoreError
from opsagent.store.queue import Receipt, related
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line

_KINDS: dict[str, type[Destination[Any]]] = {"slack": Slack, "jira": Jira, "webhook": Webhook}


class Delivery(NamedTuple):
    said: str
    is_new: bool


def check_destinations(desk: Runtime, wanted: Sequence[str]) -> None:
    """Raises `UsageError` for one that lacks a setting. Asks no server."""
    for name in wanted:
        destination_of(desk, name)


def only_destination(desk: Runtime) -> str:
    """The one that has an address."""
    names = [name for name, kind in _KINDS.items() if desk.settings.table(name, kind.model).url]
    if not names:
        raise UsageError(
            "No destination is set.",
            f"Set url under [slack], [jira] or [webhook] in {desk.settings.file}.",
        )
    if len(names) > 1:
        choices = " or ".join(f"--to {name}" for name in names)
        raise UsageError("It is not clear where to publish.", f"Give {choices}, or several.")
    return names[0]


def destination_of(desk: Runtime, name: str) -> Destination[Any]:
    if name not in _KINDS:
        raise UsageError(f"Cannot publish to {one_line(name, 40)!r}.", f"Try: {', '.join(_KINDS)}.")
    return _KINDS[name](desk.settings, desk.mask)


def parcel_of(report: Report, link: str | None = None) -> Publication:
    if not report.id:
        return Publication(report, None, link)
    with database().reading() as connection:
        entry = incidents.entry_of(connection, report.id)
    # A report from another machine may bear the id of one of ours.
    is_same = entry and (entry.question, entry.summary) == (report.question, report.summary)
    return Publication(report, entry.as_past() if entry and is_same else None, link)


def has_arrived(desk: Runtime, report: Report, destination: str) -> bool:
    """By its receipt. Where that cannot be read, `publish` says why."""
    place = destination_of(desk, destination)
    with suppress(StoreError):
        own = Receipt(place.target, place.mark(parcel_of(report)), subject="")
        with database().reading() as connection:
            return any(one.result is not None for one in related(connection, own))
    return False


def publish_report(desk: Runtime, report: Report, destination: str, *, again: bool = False) -> str:
    """Says what was done. Safe to repeat. With `again`, it is sent even if it has been before."""
    place = destination_of(desk, destination)
    with _held(desk, place, report, subject_of(report), None) as (parcel, claim, deadline):
        return _deliver(place, parcel, claim, deadline, again).said


def announce(desk: Runtime, report: Report, destination: str, link: str | None) -> Delivery:
    """For a server, where many groups of alerts may lead to one cause. `link` is to the page."""
    place = destination_of(desk, destination)
    with _held(desk, place, report, cause_of(report), link) as (parcel, claim, deadline):
        if claim.receipt.result is None and (why := place.why_no_news(parcel, claim)):
            return Delivery(f"Not sent to {place.product}, as {why}.", is_new=False)
        return _deliver(place, parcel, claim, deadline, again=False)


@contextmanager
def _held(
    desk: Runtime, place: Destination[Any], report: Report, subject: str, link: str | None
) -> Iterator[tuple[Publication, PublishLock, Deadline]]:
    deadline = Deadline(TOTAL_SECONDS)
    try:
        parcel = parcel_of(report, link)
        blank = Receipt(place.target, place.mark(parcel), _within(desk, subject), report.onset)
        with claimed(database(), blank, deadline) as claim:
            yield parcel, claim, deadline
    except StoreError as error:
        problem = f"{error.problem} Without its receipts, nothing is sent to {place.product}."
        raise PublishError(problem, error.fix, may_pass=True) from None


def _deliver(
    place: Destination[Any],
    parcel: Publication,
    claim: PublishLock,
    deadline: Deadline,
    again: bool,
) -> Delivery:
    result, is_new = claim.receipt.result, False
    if again or result is None:
        result, is_new = place.deliver(parcel, claim, deadline, again)
        claim.settle(result)
    done = "Published" if is_new else "Already published"
    return Delivery(f"{done} to {place.describe(result)}.", is_new)


def _within(desk: Runtime, subject: str) -> str:
    """The same subject in other sources is another."""
    chosen, settings = desk.choices, desk.settings
    sources = [settings.prometheus.address, settings.loki.address, *map(str, chosen.paths)]
    return digest(subject, context_of(desk), sources, chosen.namespaces, chosen.labels)
