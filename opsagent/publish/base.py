"""What the destinations share: sending, errors, and publishing only once."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from urllib.parse import unquote

from opsagent.domain.report import PastIncident, Report
from opsagent.errors import OutputError, UsageError
from opsagent.http.client import HttpClient, NoAnswerError, post_once
from opsagent.http.errors import HttpReply
from opsagent.masking import Masker
from opsagent.publish.document import Document, build_document
from opsagent.render import shared
from opsagent.settings.connections import DestinationSettings, WebhookSettings
from opsagent.settings.schema import Settings
from opsagent.store import queue
from opsagent.store.database import Database, StoreError
from opsagent.store.queue import Receipt
from opsagent.util.concurrency import Deadline, asked_wait, backoff
from opsagent.util.units import duration, rfc3339

# A lock expires this long after its holder's deadline, in case the holder was killed.
_LOCK_GRACE_SECONDS = 15.0
_LOCK_POLL_SECONDS = 0.1

TOTAL_SECONDS = 60.0
MAX_REQUEST_SECONDS = 20.0
FIRST_WAIT_SECONDS = 1.0
_MAX_RETRIES = 3

_SettingsT = TypeVar("_SettingsT", bound=DestinationSettings)
Payload = dict[str, Any]


class PublishError(OutputError):
    """A report was not delivered. Says whether and when to try again."""

    def __init__(
        self, problem: str, fix: str = "", *, may_pass: bool = False, wait: float = 0.0
    ) -> None:
        super().__init__(problem, fix)
        self.may_pass = may_pass  # a later retry is safe, and may succeed
        self.wait = wait  # seconds to wait before that retry


class DeliveryUnknownError(PublishError):
    """The request was sent, but it is not known whether the destination acted on it."""


@dataclass(frozen=True, slots=True)
class Publication:
    report: Report
    outcome: PastIncident | None = None  # its history entry, which may hold a resolution
    page: str | None = None  # the URL of the full report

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

    def note_sent(self, when: float | None) -> None:
        """Store the time before a request is sent, in case of a crash. None clears it."""
        receipt = self.receipt._replace(sent=when)
        with self.database.writing() as connection:
            queue.put(connection, receipt)
        self.receipt = receipt

    def settle(self, result: str) -> None:
        """Mark the report as delivered. This is stored when the lock is released."""
        self.receipt = self.receipt._replace(result=result)

    def settle_related(self, receipt: Receipt, result: str) -> None:
        with self.database.writing() as connection:
            queue.put(connection, receipt._replace(result=result))


class Destination(ABC, Generic[_SettingsT]):
    """A service that reports are published to. An instance is used by one thread."""

    product: ClassVar[str]
    model: type[_SettingsT]

    def __init__(self, settings: Settings, mask: Callable[[str], str]) -> None:
        """Read the destination's settings. Raises `UsageError` if one is missing."""
        table = self.product.lower()
        self.settings = settings.table(table, self.model)
        self.server = HttpClient(self.product, self.settings, _with_url_masked(self.settings, mask))
        self.setting, self.quote = self.server.faults.setting, self.server.faults.quote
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
        """Return the receipt's key. A new resolution changes it, so the report is sent again."""
        return digest(mark_of(publication.report), shared.resolution(publication.outcome))

    def describe(self, result: str) -> str:
        return self.where

    def why_no_news(self, publication: Publication, lock: PublishLock) -> str | None:
        """Return why the server should not send this report, or None if it should."""
        return None

    @abstractmethod
    def payload(self, publication: Publication) -> Payload: ...

    @abstractmethod
    def deliver(
        self, publication: Publication, lock: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        """Send the report. With `again`, send it even if it may have arrived before."""

    def fix_for(self, reply: HttpReply) -> str:
        if reply.status in (401, 403):
            return f"Check {self.setting('url')} and {self.setting('token')}."
        return f"Check {self.setting('url')}."

    def error_text(self, reply: HttpReply) -> str:
        return self.quote(reply.words)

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
        detail, wait = self.error_text(reply), asked_wait(reply.retry_after) or 0.0
        problem = f"{self.server.name} answered {reply.status}{f' ({detail})' if detail else ''}."
        if reply.status == 407:
            return PublishError(problem, f"Check {self.setting('proxy')}, or HTTP_PROXY.")
        if not _is_busy(reply):
            return PublishError(problem, self.fix_for(reply))
        wait_note = f" It asks for a wait of {duration(wait)}." if wait else ""
        return PublishError(problem + wait_note, may_pass=True, wait=wait)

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
            raise PublishError(error.problem, error.fix, may_pass=True) from None
        if lock and self.is_delivery_unknown(reply):
            raise DeliveryUnknownError(self.error_for(reply).problem)
        if lock and reply.status >= 300:
            lock.note_sent(earlier)
        if _is_busy(reply):
            raise self.error_for(reply)
        return reply


@contextmanager
def claimed(database: Database, blank: Receipt, deadline: Deadline) -> Iterator[PublishLock]:
    """Wait for the lock on a report, hold it, and store its receipt on release."""
    while not (lock := _try_lock(database, blank, deadline.remaining + _LOCK_GRACE_SECONDS)):
        # Keep half of the time for sending.
        if deadline.elapsed > deadline.seconds / 2:
            raise PublishError(
                "Another opsagent is publishing this report, or was stopped while publishing it.",
                may_pass=True,
                wait=deadline.remaining + _LOCK_GRACE_SECONDS,
            )
        time.sleep(_LOCK_POLL_SECONDS)
    try:
        yield lock
    finally:
        # If this write fails, the lock expires and the delivery stays unknown, which is safe.
        with suppress(StoreError), database.writing() as connection:
            queue.put(connection, lock.receipt._replace(held_until=0.0))


def _try_lock(database: Database, blank: Receipt, seconds: float) -> PublishLock | None:
    with database.writing() as connection:
        now, related = time.time(), queue.related(connection, blank)
        if any(receipt.held_until > now for receipt in related):
            return None
        current = next((receipt for receipt in related if receipt.mark == blank.mark), blank)
        held = current._replace(held_until=now + seconds)
        queue.put(connection, held)
    return PublishLock(database, held, [receipt for receipt in related if receipt is not current])


def digest(*parts: object) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def subject_of(report: Report) -> str:
    """Return a digest of what was asked and what was blamed, whatever the window."""
    alerts = sorted(digest(alert.name, alert.labels) for alert in report.alerts if not alert.query)
    blamed = [(suspect.who, suspect.kind) for suspect in report.suspects[:1]]
    asked = (report.question, report.scope.services, alerts)
    return digest(report.simulated, asked, report.verdict, blamed)


def cause_of(report: Report) -> str:
    """Return a digest of what was blamed, whichever alert fired. This needs an onset."""
    if not (report.suspects and report.onset):
        return subject_of(report)
    first = report.suspects[0]
    return digest(report.simulated, report.verdict, first.who, first.labels, first.kind)


def mark_of(report: Report) -> str:
    """Leaves out what a model chose or wrote, which differs from run to run."""
    # The figures tell two systems apart of which the same question was asked.
    measured = sorted((fact.who, fact.statement) for fact in report.evidence if not fact.tool)
    window = [rfc3339(instant) for instant in (report.scope.start, report.scope.end)]  # as saved
    return digest(subject_of(report), window, measured or [gap.text for gap in report.gaps])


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
