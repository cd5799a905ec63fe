"""What the destinations share: their settings, their time limit, and a careful POST."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from urllib.parse import unquote

from opsagent.domain.report import PastIncident, Report
from opsagent.errors import UsageError
from opsagent.http.client import HttpClient, NoAnswerError, post_once
from opsagent.http.errors import HttpReply
from opsagent.masking import Masker
from opsagent.publish.claim import PublishLock
from opsagent.publish.document import Document, document_of
from opsagent.publish.errors import DeliveryUnknownError, PublishError
from opsagent.publish.marks import digest, mark_of
from opsagent.render import shared
from opsagent.settings.connections import DestinationSettings, WebhookSettings
from opsagent.settings.schema import Settings
from opsagent.util.concurrency import Deadline, asked_wait, backoff
from opsagent.util.units import duration

TOTAL_SECONDS = 60.0
ANSWER_SECONDS = 20.0
FIRST_WAIT_SECONDS = 1.0
_RETRIES = 3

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

        With `once`, a request that may have been acted on is not repeated: it raises `DeliveryUnknownError`.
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
