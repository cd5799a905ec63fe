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
from opsagent.publish.document import Document, document_of
from opsagent.render import shared
from opsagent.settings.connections import DestinationSettings, WebhookSettings
from opsagent.settings.schema import Settings
from opsagent.store import queue
from opsagent.store.database import Database, StoreError
from opsagent.store.queue import Receipt
from opsagent.util.concurrency import Deadline, asked_wait, backoff
from opsagent.util.units import duration, rfc3339

# Beyond the holder's own time limit, after which it is taken to have been killed.
_GRACE_SECONDS = 15.0
_POLL_SECONDS = 0.1

TOTAL_SECONDS = 60.0
ANSWER_SECONDS = 20.0
FIRST_WAIT_SECONDS = 1.0
_RETRIES = 3


class PublishError(OutputError):
    def __init__(
        self, problem: str, fix: str = "", *, may_pass: bool = False, wait: float = 0.0
    ) -> None:
        super().__init__(problem, fix)
        self.may_pass = may_pass  # a later try is safe, and may work
        self.wait = wait  # seconds before which one is unlikely to


class DeliveryUnknownError(PublishError):
    """The request left, and may or may not have been acted on."""


@dataclass
class PublishLock:
    database: Database
    receipt: Receipt
    kin: list[Receipt]  # of other reports on the same subject

    def note_sent(self, when: float | None) -> None:
        """Before a request leaves, so that a crash leaves it in doubt; None once it is refused."""
        receipt = self.receipt._replace(sent=when)
        with self.database.writing() as connection:
            queue.put(connection, receipt)
        self.receipt = receipt

    def settle(self, result: str) -> None:
        self.receipt = self.receipt._replace(result=result)

    def settle_kin(self, kin: Receipt, result: str) -> None:
        with self.database.writing() as connection:
            queue.put(connection, kin._replace(result=result))


@contextmanager
def claimed(database: Database, blank: Receipt, deadline: Deadline) -> Iterator[PublishLock]:
    while not (claim := _taken(database, blank, deadline.remaining + _GRACE_SECONDS)):
        # The rest of the time is for sending.
        if deadline.elapsed > deadline.seconds / 2:
            raise PublishError(
                "Another opsagent is publishing this report, or was stopped while it did.",
                may_pass=True,
                wait=deadline.remaining + _GRACE_SECONDS,
            )
        time.sleep(_POLL_SECONDS)
    try:
        yield claim
    finally:
        # If this is lost, the hold runs out and the receipt stays in doubt, which is safe.
        with suppress(StoreError), database.writing() as connection:
            queue.put(connection, claim.receipt._replace(held_until=0.0))


def _taken(database: Database, blank: Receipt, seconds: float) -> PublishLock | None:
    with database.writing() as connection:
        now, related = time.time(), queue.related(connection, blank)
        if any(one.held_until > now for one in related):
            return None
        own = next((one for one in related if one.mark == blank.mark), blank)
        held = own._replace(held_until=now + seconds)
        queue.put(connection, held)
    return PublishLock(database, held, [one for one in related if one is not own])


def digest(*parts: object) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def subject_of(report: Report) -> str:
    """What was asked and what was blamed, whatever the window."""
    alerts = sorted(digest(one.name, one.labels) for one in report.alerts if not one.query)
    blamed = [(one.who, one.kind) for one in report.suspects[:1]]
    asked = (report.question, report.scope.services, alerts)
    return digest(report.simulated, asked, report.verdict, blamed)


def cause_of(report: Report) -> str:
    """What was blamed, whichever alert asked. It takes an onset to tell it from the next time."""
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


Own = TypeVar("Own", bound=DestinationSettings)
Payload = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Publication:
    report: Report
    outcome: PastIncident | None = None  # what the history has of it
    page: str | None = None

    @property
    def document(self) -> Document:
        return document_of(self.report, self.outcome, self.page)


class PublishResult(NamedTuple):
    result: str = ""  # for the receipt
    is_new: bool = True


class Destination(ABC, Generic[Own]):
    """Serves one thread."""

    product: ClassVar[str]
    model: type[Own]

    def __init__(self, settings: Settings, mask: Callable[[str], str]) -> None:
        """Raises `UsageError` where a setting is missing."""
        table = self.product.lower()
        self.settings = settings.table(table, self.model)
        self.server = HttpClient(self.product, self.settings, _hiding(self.settings, mask))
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
        return digest(self.product, self.settings.url)

    def mark(self, parcel: Publication) -> str:
        """A resolution is news, so with one the report is sent anew."""
        return digest(mark_of(parcel.report), shared.resolution(parcel.outcome))

    def describe(self, result: str) -> str:
        return self.where

    def why_no_news(self, parcel: Publication, claim: PublishLock) -> str | None:
        """Why a report that no person chose to send should stay away."""
        return None

    @abstractmethod
    def payload(self, parcel: Publication) -> Payload: ...

    @abstractmethod
    def deliver(
        self, parcel: Publication, claim: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        """With `again`, whatever may have arrived before."""

    def fix_for(self, reply: HttpReply) -> str:
        if reply.status in (401, 403):
            return f"Check {self.setting('url')} and {self.setting('token')}."
        return f"Check {self.setting('url')}."

    def words_of(self, reply: HttpReply) -> str:
        return self.quote(reply.words)

    def leaves_doubt(self, reply: HttpReply) -> bool:
        return reply.status >= 500

    def refusal(self, reply: HttpReply) -> PublishError:
        if reply.location:
            # The rest of it may repeat the secret part of our address.
            host = re.match(r"(?:\w+:)?//(?:[^/?#]*@)?([^/?#]+)", reply.location)
            return PublishError(
                f"{self.server.name} redirects to {self.quote(host[1]) if host else 'another path'}"
                ", and no redirect is followed.",
                f"Set {self.setting('url')} to the final address, or check for a login page.",
            )
        words, wait = self.words_of(reply), asked_wait(reply.retry_after) or 0.0
        problem = f"{self.server.name} answered {reply.status}{f' ({words})' if words else ''}."
        if reply.status == 407:
            return PublishError(problem, f"Check {self.setting('proxy')}, or HTTP_PROXY.")
        if not _is_busy(reply):
            return PublishError(problem, self.fix_for(reply))
        asked = f" It asks for a wait of {duration(wait)}." if wait else ""
        return PublishError(problem + asked, may_pass=True, wait=wait)

    def post(
        self,
        url: str,
        payload: Payload,
        deadline: Deadline,
        once: PublishLock | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> HttpReply:
        """Retries while the server is busy, and returns any other answer.

        With `once`, a request that may have been acted on is not repeated: it raises
        `DeliveryUnknownError`.
        """
        retries = 0
        while True:
            try:
                return self._attempt(url, payload, headers or {}, deadline, once)
            except PublishError as error:
                wait = backoff(retries, FIRST_WAIT_SECONDS, error.wait or None)
                # A request made in the last moment would only end in doubt.
                is_late = wait + ANSWER_SECONDS / 2 > deadline.remaining
                if isinstance(error, DeliveryUnknownError) or is_late or retries >= _RETRIES:
                    raise
            time.sleep(wait)
            retries += 1

    def _attempt(
        self,
        url: str,
        payload: Payload,
        headers: Mapping[str, str],
        deadline: Deadline,
        once: PublishLock | None,
    ) -> HttpReply:
        earlier = once.receipt.sent if once else None
        if once:
            once.note_sent(time.time())
        try:
            seconds = min(ANSWER_SECONDS, deadline.remaining)
            reply = post_once(self.server, url, payload, headers, seconds)
        except NoAnswerError as lost:
            if once and lost.was_sent:
                raise DeliveryUnknownError(lost.problem) from None
            if once:
                once.note_sent(earlier)
            raise PublishError(lost.problem, lost.fix, may_pass=True) from None
        if once and self.leaves_doubt(reply):
            raise DeliveryUnknownError(self.refusal(reply).problem)
        if once and reply.status >= 300:
            once.note_sent(earlier)
        if _is_busy(reply):
            raise self.refusal(reply)
        return reply


def _is_busy(reply: HttpReply) -> bool:
    return reply.status in (408, 429) or (reply.status >= 500 and reply.status not in (501, 505))


def _hiding(settings: DestinationSettings, mask: Callable[[str], str]) -> Callable[[str], str]:
    """An answer may repeat any part of the address, also one too plain to be masked in logs."""
    if not isinstance(settings, WebhookSettings):
        return mask
    parts = [settings.tail, *re.split("[/?&=]", settings.tail)]
    own = Masker(secrets=[*parts, *map(unquote, parts)])
    return lambda text: own(mask(text))
