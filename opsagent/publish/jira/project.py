"""Makes the ticket unless it is there. Jira has no idempotency key, and its search lags."""

import time
from collections.abc import Callable
from contextlib import suppress

from opsagent.errors import UsageError
from opsagent.http.errors import HttpReply
from opsagent.publish.claim import PublishLock
from opsagent.publish.destination import Destination, Payload, Publication, PublishResult
from opsagent.publish.errors import DeliveryUnknownError, PublishError
from opsagent.publish.jira import answers
from opsagent.publish.jira.ticket import fields_of, label_for
from opsagent.publish.marks import digest, mark_of
from opsagent.settings.connections import JiraSettings
from opsagent.settings.schema import Settings
from opsagent.store.queue import Receipt
from opsagent.util.concurrency import Deadline
from opsagent.util.units import HOUR, MINUTE, duration

# Atlassian puts the lag at seconds for most changes, and at minutes for some.
INDEXED_WITHIN = 5 * MINUTE
PAUSES = (1.0, 2.0, 4.0, 8.0)
# After this, a run that blames the same is no longer taken for a retry of one that failed.
_RETRIED_WITHIN = HOUR


class Jira(Destination[JiraSettings]):
    product, model = "Jira", JiraSettings

    def __init__(self, settings: Settings, mask: Callable[[str], str]) -> None:
        super().__init__(settings, mask)
        own = self.settings
        if "project" in own.lacking:
            raise UsageError(
                "No Jira project is set.", f"Set {self.setting('project')} to its key, such as OPS."
            )
        if "token" in own.lacking:
            raise UsageError("No credentials are set for Jira.", f"Set {self._credentials}.")
        self._api = f"{own.address}/rest/api/{3 if own.is_cloud else 2}"

    @property
    def where(self) -> str:
        return f"{self.server.name}, project {self.settings.project}"

    @property
    def target(self) -> str:
        return digest(self.product, self.settings.address, self.settings.project)

    def mark(self, parcel: Publication) -> str:
        return mark_of(parcel.report)

    def describe(self, result: str) -> str:
        if self.settings.address.startswith("https://api.atlassian.com/"):  # which has no pages
            return f"Jira as {result}"
        return f"Jira as {result} ({self.settings.address}/browse/{result})"

    def payload(self, parcel: Publication) -> Payload:
        return {"fields": fields_of(parcel, self.settings, self.mark(parcel))}

    def why_no_news(self, parcel: Publication, claim: PublishLock) -> str | None:
        return None if parcel.report.suspects else "a report with no suspect makes no ticket"

    def deliver(
        self, parcel: Publication, claim: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        if not again and (key := self._made_before(claim, deadline)):
            return PublishResult(key, is_new=False)
        try:
            return PublishResult(self._create(self.payload(parcel), claim, deadline))
        except DeliveryUnknownError as error:
            # With `again`, the search would find the older ticket.
            if not again and (key := self._awaited(claim.receipt.mark, deadline)):
                return PublishResult(key)
            raise _too_soon(f"{error.problem} It may have made the ticket", time.time()) from None

    def _made_before(self, claim: PublishLock, deadline: Deadline) -> str | None:
        own, now = claim.receipt, time.time()
        retried = [one for one in claim.kin if _is_retry_of(own, one, now)]
        if known := next((one.result for one in retried if one.result), None):
            return known
        if key := self._search(own.mark, deadline):
            return key
        for one in retried:
            if key := self._search(one.mark, deadline):
                claim.settle_kin(one, key)
                return key
        sent = max(one.sent or 0.0 for one in (own, *retried))
        if now < sent + INDEXED_WITHIN:
            raise _too_soon(f"An earlier try may have made a ticket in {self.where}", sent)
        return None

    def _search(self, mark: str, deadline: Deadline) -> str | None:
        marked = f'labels = "{label_for(mark)}" OR description ~ "\\"{label_for(mark)}\\""'
        jql = f'project = "{self.settings.project}" AND ({marked}) ORDER BY created ASC'
        url = f"{self._api}/search/jql" if self.settings.is_cloud else f"{self._api}/search"
        reply = self.post(url, {"jql": jql, "maxResults": 1, "fields": ["key"]}, deadline)
        issues = answers.parsed(reply).get("issues")
        if reply.status != 200 or answers.refuses_login(reply) or not isinstance(issues, list):
            raise self.refusal(reply)
        if issues and not answers.ticket_key(issues[0]):
            raise self.refusal(reply)
        return answers.ticket_key(issues[0]) if issues else None

    def _awaited(self, mark: str, deadline: Deadline) -> str | None:
        with suppress(PublishError):
            for pause in PAUSES:
                if pause < deadline.remaining:
                    time.sleep(pause)
                    if key := self._search(mark, deadline):
                        return key
        return None

    def _create(self, payload: Payload, claim: PublishLock, deadline: Deadline) -> str:
        reply = self.post(f"{self._api}/issue", payload, deadline, once=claim)
        refuses_labels = reply.status == 400 and "labels" in answers.field_errors(reply)
        # Unless the user's own labels are at fault, the project's screen has no such field.
        if refuses_labels and "labels" not in self.settings.fields:
            del payload["fields"]["labels"]
            reply = self.post(f"{self._api}/issue", payload, deadline, once=claim)
        if reply.status >= 300:
            raise self.refusal(reply)
        if not (key := answers.ticket_key(answers.parsed(reply))):
            raise DeliveryUnknownError(
                f"{self.server.name} answered {reply.status}, but named no ticket."
            )
        return key

    def words_of(self, reply: HttpReply) -> str:
        if reply.status == 200 and answers.refuses_login(reply):
            return "but refused the login"
        return self.quote(
            "; ".join(one.rstrip(".") for one in answers.complaints(reply)) or reply.words, 600
        )

    def fix_for(self, reply: HttpReply) -> str:
        fields, project = answers.field_errors(reply), self.settings.project
        rights = f"the account may browse {project} and create issues in it"
        if answers.refuses_login(reply):
            return (
                f"Check {self._credentials}. After failed logins, Jira may want one in a browser."
            )
        if reply.status == 403:
            return f"Check {self._credentials}, and that {rights}."
        if reply.status != 400:
            kind = "cloud" if self.settings.is_cloud else "data-center"
            return (
                f"Check {self.setting('url')}, the base address without /rest or /browse, and "
                f"{self.setting('deployment')}, which is taken as {kind}."
            )
        if not fields or fields.keys() & {"project", "pid"}:
            return f"Check {self.setting('project')}, and that {rights}."
        if "issuetype" in fields:
            return f"Set {self.setting('issue_type')} to a type that {project} has."
        if fields.keys() & {"summary", "description"}:
            return f"Check {self.setting('deployment')}, and the type's screen for creating issues."
        return f"Set or correct those fields in {self.setting('fields')}."

    @property
    def _credentials(self) -> str:
        token = self.setting("token")
        if self.settings.is_cloud:
            return f"{self.setting('username')} (the account's e-mail) and {token} (an API token)"
        return f"{token} (a personal access token)"


def _is_retry_of(own: Receipt, other: Receipt, now: float) -> bool:
    """With a window such as --since 10m, the same command gives a slightly different report."""
    if other.result is None and other.sent is None:
        return False
    if own.onset is not None and other.onset is not None:
        return own.began_with(other)
    return other.result is None and now < (other.sent or 0.0) + _RETRIED_WITHIN


def _too_soon(doubt: str, sent: float) -> PublishError:
    wait = max(1.0, sent + INDEXED_WITHIN - time.time())
    return PublishError(
        f"{doubt}, which its search does not show yet.",
        f"A retry looks for it, and makes none for the next {duration(wait)}.",
        may_pass=True,
        wait=wait,
    )
