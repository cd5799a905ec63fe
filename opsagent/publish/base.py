"""What the destinations share: sending, errors, and publishing only once."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from sqlite3 import Connection
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from urllib.parse import unquote

from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.report import PastIncident, Report
from opsagent.errors import OutputError, UsageError
from opsagent.http.client import HttpClient, NoAnswerError, post_once
from opsagent.http.errors import HttpReply
from opsagent.masking import Masker
from opsagent.publish.document import Document, build_document
from opsagent.render import shared
from opsagent.settings.connections import DestinationSettings, WebhookSettings
from opsagent.settings.schema import Settings
from opsagent.store import incidents, queue
from opsagent.store.database import Database, StoreError
from opsagent.store.queue import Receipt
from opsagent.util.concurrency import Deadline, backoff, parse_retry_after
from opsagent.util.units import duration, rfc3339

# A lock expires this long after its holder's deadline, in case the holder was killed.
_LOCK_GRACE_SECONDS = 15.0
_LOCK_POLL_SECONDS = 0.1

MAX_PUBLISH_SECONDS = 60.0
MAX_REQUEST_SECONDS = 20.0
FIRST_WAIT_SECONDS = 1.0
_MAX_RETRIES = 3

_URL = re.compile(r"https?://[^\s,;()]*\w")

_SettingsT = TypeVar("_SettingsT", bound=DestinationSettings)
Payload = dict[str, Any]


class PublishError(OutputError):
    """A report was not delivered. Says whether and when to try again."""

    def __init__(
        self, problem: str, fix: str = "", *, retryable: bool = False, wait: float = 0.0
    ) -> None:
        super().__init__(problem, fix)
        self.retryable = retryable  # a later retry is safe, and may succeed
        self.wait = wait  # seconds to wait before that retry


class DeliveryUnknownError(PublishError):
    """The request was sent, but it is not known whether the destination acted on it."""


@dataclass(frozen=True, slots=True)
class Publication:
    report: Report
    outcome: PastIncident | None = None  # its history entry, which may hold a resolution
    page: str | None = None  # the URL of the full report
    # The same before it was masked again. Receipts use it, so that a new rule repeats no message.
    saved: "Publication | None" = None

    @property
    def document(self) -> Document:
        return build_document(self.report, self.outcome, self.page)


class PublishResult(NamedTuple):
    result: str = ""  # stored in the receipt: a ticket key, or empty
    is_new: bool = True


@dataclass
class PublishLock:
    """The right to send one report to one destination. One thread holds it at a time."""

    database: Database
    receipt: Receipt
    related: list[Receipt]  # of other reports on the same subject
    old_marks: list[str] = field(default_factory=list)  # that older releases gave this report
    old_receipt: Receipt | None = None  # stored under one of those

    def inherit(self, old_marks: list[str]) -> None:
        """Take over what an older release's receipt says about this report."""
        with self.database.reading() as connection:
            receipts = [
                receipt
                for mark in old_marks
                for receipt in queue.related_receipts(connection, self.receipt._replace(mark=mark))
                if receipt.mark == mark
            ]
        receipts.sort(key=lambda receipt: (receipt.result is None, -(receipt.sent or 0.0)))
        self.old_marks, self.old_receipt = old_marks, next(iter(receipts), None)
        if (old := self.old_receipt) and self.receipt.result is None:
            sent = self.receipt.sent or old.sent
            self.receipt = self.receipt._replace(sent=sent, result=old.result)

    def note_sent(self, when: float | None) -> None:
        """Store the time before a request is sent, in case of a crash. None clears it."""
        receipt = self.receipt._replace(sent=when)
        with self.database.writing() as connection:
            queue.save_receipt(connection, receipt)
        self.receipt = receipt

    def settle(self, result: str) -> None:
        """Mark the report as delivered. This is stored when the lock is released."""
        self.receipt = self.receipt._replace(result=result)

    def settle_related(self, receipt: Receipt, result: str) -> None:
        with self.database.writing() as connection:
            queue.save_receipt(connection, receipt._replace(result=result))


class Destination(ABC, Generic[_SettingsT]):
    """A service that reports are published to. An instance is used by one thread."""

    product: ClassVar[str]
    model: type[_SettingsT]

    def __init__(self, settings: Settings, mask: Callable[[str], str]) -> None:
        """Read the destination's settings. Raises `UsageError` if one is missing."""
        table = self.product.lower()
        self.settings = settings.table(table, self.model)
        self.server = HttpClient(self.product, self.settings, _with_url_masked(self.settings, mask))
        self.setting, self.quote = self.server.errors.setting, self.server.errors.quote
        if not self.settings.url:
            raise UsageError(
                f"No address is set for {table}.",
                f"Set {self.setting('url')}, or url under [{table}] in {settings.file}.",
            )

    @property
    def where(self) -> str:
        return self.server.name

    @property
    def target(self) -> str:
        """The digest that identifies this destination in receipts."""
        return digest(self.product, self.settings.url)

    def mark(self, publication: Publication) -> str:
        """Return the key of the publication's receipt."""
        saved = publication.saved or publication
        return self.qualify_mark(findings_mark(saved.report), saved)

    def qualify_mark(self, mark: str, publication: Publication) -> str:
        """Add the resolution to a report's mark, so that a new resolution is sent too."""
        return digest(mark, shared.resolution(publication.outcome))

    def describe(self, result: str) -> str:
        return self.where

    def reason_to_skip(self, publication: Publication, lock: PublishLock) -> str | None:
        """Return why the server should not send this report, or None if it should."""
        return None

    @abstractmethod
    def payload(self, publication: Publication) -> Payload: ...

    def deliver(
        self, publication: Publication, lock: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        """Send the report, unless an older release has already done so and `again` is false."""
        saved = publication.saved or publication
        with lock.database.reading() as connection:
            reports = [saved.report, *_saved_runs(connection, saved.report)]
        old_marks = (self.qualify_mark(legacy_mark(report), saved) for report in reports)
        lock.inherit(list(dict.fromkeys(old_marks)))
        if lock.receipt.result is not None and not again:
            return PublishResult(lock.receipt.result, is_new=False)
        return self.send(publication, lock, deadline, again)

    @abstractmethod
    def send(
        self, publication: Publication, lock: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        """Send the report. With `again`, send it even if it may have arrived before."""

    def fix_for(self, reply: HttpReply) -> str:
        if reply.status in (401, 403):
            return f"Check {self.setting('url')} and {self.setting('token')}."
        return f"Check {self.setting('url')}."

    def error_text(self, reply: HttpReply) -> str:
        return self.quote(reply.message)

    def is_delivery_unknown(self, reply: HttpReply) -> bool:
        return reply.status >= 500

    def error_for(self, reply: HttpReply) -> PublishError:
        if reply.location:
            # Show only the host: the path may repeat the secret part of our URL.
            host = re.match(r"(?:\w+:)?//(?:[^/?#]*@)?([^/?#]+)", reply.location)
            return PublishError(
                f"{self.server.name} redirects to {self.quote(host[1]) if host else 'another path'}"
                ", and no redirect is followed.",
                f"Set {self.setting('url')} to the final address, or check for a login page.",
            )
        detail, wait = self.error_text(reply), parse_retry_after(reply.retry_after) or 0.0
        problem = f"{self.server.name} answered {reply.status}{f' ({detail})' if detail else ''}."
        if reply.status == 407:
            return PublishError(problem, f"Check {self.setting('proxy')}, or HTTP_PROXY.")
        if not _is_busy(reply):
            return PublishError(problem, self.fix_for(reply))
        wait_note = f" It asks for a wait of {duration(wait)}." if wait else ""
        return PublishError(problem + wait_note, retryable=True, wait=wait)

    def post(
        self,
        url: str,
        payload: Payload,
        deadline: Deadline,
        lock: PublishLock | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> HttpReply:
        """POST, and retry while the server is busy. With `lock`, never risk a duplicate."""
        retries = 0
        while True:
            try:
                return self._attempt(url, payload, headers or {}, deadline, lock)
            except PublishError as error:
                wait = backoff(retries, FIRST_WAIT_SECONDS, error.wait or None)
                # A request sent just before the deadline would have an unknown outcome.
                is_late = wait + MAX_REQUEST_SECONDS / 2 > deadline.remaining
                if isinstance(error, DeliveryUnknownError) or is_late or retries >= _MAX_RETRIES:
                    raise
            time.sleep(wait)
            retries += 1

    def _attempt(
        self,
        url: str,
        payload: Payload,
        headers: Mapping[str, str],
        deadline: Deadline,
        lock: PublishLock | None,
    ) -> HttpReply:
        earlier = lock.receipt.sent if lock else None
        if lock:
            lock.note_sent(time.time())
        try:
            seconds = min(MAX_REQUEST_SECONDS, deadline.remaining)
            reply = post_once(self.server, url, payload, headers, seconds)
        except NoAnswerError as error:
            if lock and error.was_sent:
                raise DeliveryUnknownError(error.problem) from None
            if lock:
                lock.note_sent(earlier)
            raise PublishError(error.problem, error.fix, retryable=True) from None
        if lock and self.is_delivery_unknown(reply):
            raise DeliveryUnknownError(self.error_for(reply).problem)
        if lock and reply.status >= 300:
            lock.note_sent(earlier)
        if _is_busy(reply):
            raise self.error_for(reply)
        return reply


@contextmanager
def publish_lock(database: Database, blank: Receipt, deadline: Deadline) -> Iterator[PublishLock]:
    """Wait for the lock on a report, hold it, and store its receipt on release."""
    while not (lock := _try_lock(database, blank, deadline.remaining + _LOCK_GRACE_SECONDS)):
        # Keep half of the time for sending.
        if deadline.elapsed > deadline.seconds / 2:
            raise PublishError(
                "Another opsagent is publishing this report, or was stopped while publishing it.",
                retryable=True,
                wait=deadline.remaining + _LOCK_GRACE_SECONDS,
            )
        time.sleep(_LOCK_POLL_SECONDS)
    try:
        yield lock
    finally:
        # If this write fails, the lock expires and the delivery stays unknown, which is safe.
        with suppress(StoreError), database.writing() as connection:
            queue.save_receipt(connection, lock.receipt._replace(held_until=0.0))


def _try_lock(database: Database, blank: Receipt, seconds: float) -> PublishLock | None:
    with database.writing() as connection:
        now, related = time.time(), queue.related_receipts(connection, blank)
        if any(receipt.held_until > now for receipt in related):
            return None
        current = next((receipt for receipt in related if receipt.mark == blank.mark), blank)
        held = current._replace(held_until=now + seconds)
        queue.save_receipt(connection, held)
    return PublishLock(database, held, [receipt for receipt in related if receipt is not current])


def digest(*parts: object) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def subject_of(report: Report) -> str:
    """Return a digest of what was asked and what was blamed, whatever the window."""
    asked = (report.question, report.scope.services, _alert_digests(report))
    return digest(report.simulated, asked, report.verdict, _blamed(report))


def cause_of(report: Report) -> str:
    """Return a digest of what was blamed, whichever alert fired. This needs an onset."""
    if not (report.suspects and report.onset):
        return subject_of(report)
    first = report.suspects[0]
    return digest(report.simulated, report.verdict, first.who, first.labels, first.kind)


def findings_mark(report: Report) -> str:
    """Return the digest by which a repeat of this report is recognised.

    It covers what was asked, blamed and measured, but none of opsagent's own sentences, which a
    release may reword, and nothing that a model chose. Receipts and Jira tickets store it, so a
    change to it makes published reports look new.
    """
    alerts, blamed = _alert_digests(report), _blamed(report)
    # For an alert, opsagent writes the question itself.
    asked = (alerts or report.question, report.scope.services)
    # The figures tell apart two systems that were asked the same question.
    measured = sorted(_fact_digest(fact) for fact in report.evidence if not fact.tool)
    findings = measured or sorted(map(_gap_digest, report.gaps))
    return digest(report.simulated, asked, report.verdict, blamed, _window(report), findings)


def legacy_mark(report: Report) -> str:
    """Return the mark that older releases stored, which depends on the report's wording."""
    measured = sorted((fact.who, fact.statement) for fact in report.evidence if not fact.tool)
    gaps = [gap.text for gap in report.gaps]
    return digest(subject_of(report), _window(report), measured or gaps)


def _saved_runs(connection: Connection, report: Report) -> list[Report]:
    """Return the reports in the history that have the same findings, however they are worded."""
    began, mark = report.onset or report.scope.start, findings_mark(report)
    saved = (
        incidents.read_report(incidents.report_json_of(connection, entry.id))
        for entry in incidents.entries(connection, None)
        if abs(entry.began - began) <= 1  # a saved report's times are rounded
    )
    return [other for other in saved if other and findings_mark(other) == mark]


def _alert_digests(report: Report) -> list[str]:
    return sorted(digest(alert.name, alert.labels) for alert in report.alerts if not alert.query)


def _blamed(report: Report) -> list[tuple[str, str]]:
    return [(suspect.who, suspect.kind) for suspect in report.suspects[:1]]


def _window(report: Report) -> list[str]:
    return [rfc3339(instant) for instant in (report.scope.start, report.scope.end)]  # as saved


def _fact_digest(fact: Evidence) -> str:
    # Rounded, since a server may add up the same samples in another order.
    figures = [None if value is None else f"{value:.3g}" for value in (fact.before, fact.during)]
    template = fact.pattern and fact.pattern.template
    change = fact.change and (fact.change.kind, fact.change.version, fact.change.commit)
    return digest(fact.who, fact.signal, figures, template, change)


def _gap_digest(gap: Gap) -> str:
    # With nothing measured, only the addresses in a gap tell two systems apart.
    return digest(gap.services, gap.signal, gap.partial, sorted(set(_URL.findall(gap.text))))


def _is_busy(reply: HttpReply) -> bool:
    return reply.status in (408, 429) or (reply.status >= 500 and reply.status not in (501, 505))


def _with_url_masked(
    settings: DestinationSettings, mask: Callable[[str], str]
) -> Callable[[str], str]:
    """Extend `mask` to every part of a webhook's URL, since a reply may repeat any of them."""
    if not isinstance(settings, WebhookSettings):
        return mask
    parts = [settings.tail, *re.split("[/?&=]", settings.tail)]
    mask_url = Masker(secrets=[*parts, *map(unquote, parts)])
    return lambda text: mask_url(mask(text))
