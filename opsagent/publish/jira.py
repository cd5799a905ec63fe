"""Publishes a report as a Jira ticket."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opsagent.errors import UsageError
from opsagent.http.errors import HttpReply
from opsagent.publish.base import (
    DeliveryUnknownError,
    Destination,
    Payload,
    Publication,
    PublishError,
    PublishLock,
    PublishResult,
    digest,
    mark_of,
)
from opsagent.publish.document import Document, DocumentLine, ever_shorter, length
from opsagent.settings.connections import JiraSettings
from opsagent.settings.schema import Settings
from opsagent.store.queue import Receipt
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, MINUTE, duration

_BRACKETS = str.maketrans({"[": "%5B", "]": "%5D"})
_ACTIVE = re.compile(
    r"""
      [\\\[\]{}|!&<#@~^*+]                      # links, mentions, macros, images, tables, styles
    | (?<![^\W_])[-_] | [-_](?![^\W_])          # styles only at the edge of a word
    | \?(?=\?) | (?<=\?)\?
    | :(?=//|[PpD(]) | (?<=mailto): | (?<=file):
    | (?<=^h\d)\. | (?<=^bq)\.
    | (?<=[^\w\s%.])\) | \((?=(?:[a-z]|on|off|flag|flagoff)\))    # emoticons
    """,
    re.VERBOSE,
)

_MAX_SUMMARY_LENGTH, _MAX_DESCRIPTION_LENGTH = 254, 32_767

# Atlassian puts the lag at seconds for most changes, and at minutes for some.
INDEXED_WITHIN = 5 * MINUTE
PAUSES = (1.0, 2.0, 4.0, 8.0)
# After this, a run that blames the same is no longer taken for a retry of one that failed.
_RETRIED_WITHIN = HOUR

Node = dict[str, Any]


def as_adf(document: Document) -> Node:
    content = list(map(_paragraph, document.opening))
    for heading, lines in document.sections.items():
        items = [{"type": "listItem", "content": [_paragraph(line)]} for line in lines]
        content.append({"type": "heading", "attrs": {"level": 2}, "content": [_text(heading)]})
        content.append({"type": "bulletList", "content": items})
    content += [{"type": "rule"}, *map(_paragraph, document.closing)]
    return {"version": 1, "type": "doc", "content": content}


def _paragraph(line: DocumentLine) -> Node:
    nodes = [_text(f"{line.label}: ", {"type": "strong"})] if line.label else []
    # Neither a text node nor a list's item may be empty.
    if text := line.noted + " " * bool(line.noted and line.link):
        nodes.append(_text(text))
    if line.link:
        nodes.append(_text(line.link.text, {"type": "link", "attrs": {"href": line.link.url}}))
    return {"type": "paragraph", "content": nodes or [_text(" ")]}


def _text(text: str, mark: Node | None = None) -> Node:
    node: Node = {"type": "text", "text": text}
    return node | {"marks": [mark]} if mark else node


def ticket_key(issue: object) -> str | None:
    key = issue.get("key") if isinstance(issue, dict) else None
    return key if isinstance(key, str) and re.fullmatch(r"\w{1,80}-\d{1,18}", key) else None


def parsed(reply: HttpReply) -> dict[str, Any]:
    try:
        answer = json.loads(reply.opening)
    except (ValueError, RecursionError):
        return {}
    return answer if isinstance(answer, dict) else {}


def field_errors(reply: HttpReply) -> dict[str, Any]:
    errors = parsed(reply).get("errors")
    return errors if isinstance(errors, dict) else {}


def complaints(reply: HttpReply) -> list[str]:
    general = parsed(reply).get("errorMessages")
    by_field = [f"{name}: {text}" for name, text in field_errors(reply).items()]
    return [*map(str, general if isinstance(general, list) else []), *by_field]


def refuses_login(reply: HttpReply) -> bool:
    """Jira may go on as if nobody had logged in, so that a search finds nothing, with a 200."""
    reason = reply.headers.get("x-seraph-loginreason", "")
    return reply.status == 401 or bool(re.search("AUTHENTICAT(ED_FAILED|ION_DENIED)", reason))


def escaped(text: str) -> str:
    """As character references, since the text's own backslash would undo a backslash's escape."""
    return _ACTIVE.sub(lambda found: f"&#{ord(found[0])};", text)


def as_wiki(document: Document) -> str:
    blocks = list(map(_line, document.opening))
    for heading, lines in document.sections.items():
        blocks.append("\n".join([f"h2. {heading}", *(f"* {_line(line)}" for line in lines)]))
    return "\n\n".join([*blocks, "----", "\n".join(map(_line, document.closing))])


def _line(line: DocumentLine) -> str:
    label = line.label and f"*{escaped(line.label)}:*"
    link = f"[{line.link.text}|{line.link.url.translate(_BRACKETS)}]" if line.link else ""
    return " ".join(filter(None, [label, escaped(line.noted), link]))


def label_for(mark: str) -> str:
    return f"opsagent-{mark}"


def fields_of(parcel: Publication, settings: JiraSettings, mark: str) -> dict[str, Any]:
    """The mark is in the description too, as a project may not take labels."""
    document = parcel.document
    document = replace(document, closing=[*document.closing, DocumentLine(label_for(mark), "Mark")])
    given = settings.fields.get("labels", [])
    labels = [*(given if isinstance(given, list) else [given]), "opsagent", label_for(mark)]
    return settings.fields | {
        "project": {"key": settings.project},
        "issuetype": {"id" if settings.issue_type.isdecimal() else "name": settings.issue_type},
        "summary": _summary(f"{document.title} · {parcel.report.scope.describe()}"),
        "description": _description(document, settings.is_cloud),
        "labels": labels,
    }


def _summary(text: str) -> str:
    cuts = (one_line(text, most) for most in range(_MAX_SUMMARY_LENGTH, 0, -1))
    return next(cut for cut in cuts if length(cut) <= _MAX_SUMMARY_LENGTH)


def _description(document: Document, is_cloud: bool) -> object:
    for shorter in ever_shorter(document):
        description = as_adf(shorter) if is_cloud else as_wiki(shorter)
        # With its structure, to be safe however Cloud counts.
        if length(json.dumps(description, ensure_ascii=False)) <= _MAX_DESCRIPTION_LENGTH:
            break
    return description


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
        issues = parsed(reply).get("issues")
        if reply.status != 200 or refuses_login(reply) or not isinstance(issues, list):
            raise self.refusal(reply)
        if issues and not ticket_key(issues[0]):
            raise self.refusal(reply)
        return ticket_key(issues[0]) if issues else None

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
        refuses_labels = reply.status == 400 and "labels" in field_errors(reply)
        # Unless the user's own labels are at fault, the project's screen has no such field.
        if refuses_labels and "labels" not in self.settings.fields:
            del payload["fields"]["labels"]
            reply = self.post(f"{self._api}/issue", payload, deadline, once=claim)
        if reply.status >= 300:
            raise self.refusal(reply)
        if not (key := ticket_key(parsed(reply))):
            raise DeliveryUnknownError(
                f"{self.server.name} answered {reply.status}, but named no ticket."
            )
        return key

    def words_of(self, reply: HttpReply) -> str:
        if reply.status == 200 and refuses_login(reply):
            return "but refused the login"
        return self.quote(
            "; ".join(one.rstrip(".") for one in complaints(reply)) or reply.words, 600
        )

    def fix_for(self, reply: HttpReply) -> str:
        fields, project = field_errors(reply), self.settings.project
        rights = f"the account may browse {project} and create issues in it"
        if refuses_login(reply):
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
