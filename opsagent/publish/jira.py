"""Publishes a report as one ticket in Jira Cloud or Data Center.

Jira has no idempotency key, so a ticket carries the report's mark, which a retry searches for.
"""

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
)
from opsagent.publish.document import Document, DocumentLine, shorter_versions, utf16_length
from opsagent.settings.connections import JiraSettings
from opsagent.settings.schema import Settings
from opsagent.store.queue import Receipt
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, MINUTE, duration

_URL_BRACKETS = str.maketrans({"[": "%5B", "]": "%5D"})
_WIKI_MARKUP = re.compile(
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

# Atlassian says that search lags by seconds for most changes, and by minutes for some.
MAX_SEARCH_LAG_SECONDS = 5 * MINUTE
SEARCH_PAUSES = (1.0, 2.0, 4.0, 8.0)
# With no onset to compare, a report on the same subject counts as a retry for this long.
_RETRY_WINDOW_SECONDS = HOUR

_AdfNode = dict[str, Any]


class Jira(Destination[JiraSettings]):
    product, model = "Jira", JiraSettings

    def __init__(self, settings: Settings, mask: Callable[[str], str]) -> None:
        super().__init__(settings, mask)
        if "project" in self.settings.missing_keys:
            raise UsageError(
                "No Jira project is set.", f"Set {self.setting('project')} to its key, such as OPS."
            )
        if "token" in self.settings.missing_keys:
            raise UsageError("No credentials are set for Jira.", f"Set {self._credentials}.")
        self._api = f"{self.settings.address}/rest/api/{3 if self.settings.is_cloud else 2}"

    @property
    def where(self) -> str:
        return f"{self.server.name}, project {self.settings.project}"

    @property
    def target(self) -> str:
        return digest(self.product, self.settings.address, self.settings.project)

    def qualify_mark(self, mark: str, publication: Publication) -> str:
        return mark  # a resolution gets no ticket of its own

    def describe(self, result: str) -> str:
        if self.settings.address.startswith("https://api.atlassian.com/"):  # serves no web pages
            return f"Jira as {result}"
        return f"Jira as {result} ({self.settings.address}/browse/{result})"

    def payload(self, publication: Publication) -> Payload:
        return {"fields": ticket_fields(publication, self.settings, self.mark(publication))}

    def reason_to_skip(self, publication: Publication, lock: PublishLock) -> str | None:
        return None if publication.report.suspects else "a report with no suspect makes no ticket"

    def send(
        self, publication: Publication, lock: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        if not again and (key := self._existing_ticket(lock, deadline)):
            return PublishResult(key, is_new=False)
        try:
            return PublishResult(self._create(self.payload(publication), lock, deadline))
        except DeliveryUnknownError as error:
            # With `again`, the search would find the older ticket.
            if not again and (key := self._wait_for_ticket(lock.receipt.mark, deadline)):
                return PublishResult(key)
            problem = f"{error.problem} It may have made the ticket"
            raise _search_lag_error(problem, time.time()) from None

    def _existing_ticket(self, lock: PublishLock, deadline: Deadline) -> str | None:
        """Return the key of an earlier attempt's ticket. Raises if it is too soon to tell."""
        current, now = lock.receipt, time.time()
        attempts = [other for other in lock.related if _is_retry_of(current, other, now)]
        if known := next((other.result for other in attempts if other.result), None):
            return known
        for mark in (current.mark, *lock.old_marks):
            if key := self._search(mark, deadline):
                return key
        for other in attempts:
            if key := self._search(other.mark, deadline):
                lock.settle_related(other, key)
                return key
        sent = max(other.sent or 0.0 for other in (current, *attempts))
        if now < sent + MAX_SEARCH_LAG_SECONDS:
            raise _search_lag_error(f"An earlier try may have made a ticket in {self.where}", sent)
        return None

    def _search(self, mark: str, deadline: Deadline) -> str | None:
        marked = f'labels = "{_label_for(mark)}" OR description ~ "\\"{_label_for(mark)}\\""'
        jql = f'project = "{self.settings.project}" AND ({marked}) ORDER BY created ASC'
        url = f"{self._api}/search/jql" if self.settings.is_cloud else f"{self._api}/search"
        reply = self.post(url, {"jql": jql, "maxResults": 1, "fields": ["key"]}, deadline)
        issues = _json_body(reply).get("issues")
        if reply.status != 200 or _login_failed(reply) or not isinstance(issues, list):
            raise self.error_for(reply)
        if issues and not _ticket_key(issues[0]):
            raise self.error_for(reply)
        return _ticket_key(issues[0]) if issues else None

    def _wait_for_ticket(self, mark: str, deadline: Deadline) -> str | None:
        """Search a few times for a ticket that may just have been created."""
        with suppress(PublishError):
            for pause in SEARCH_PAUSES:
                if pause < deadline.remaining:
                    time.sleep(pause)
                    if key := self._search(mark, deadline):
                        return key
        return None

    def _create(self, payload: Payload, lock: PublishLock, deadline: Deadline) -> str:
        reply = self.post(f"{self._api}/issue", payload, deadline, lock=lock)
        refuses_labels = reply.status == 400 and "labels" in _field_errors(reply)
        # If the user set no labels, the project must have no labels field, so send none.
        if refuses_labels and "labels" not in self.settings.fields:
            del payload["fields"]["labels"]
            reply = self.post(f"{self._api}/issue", payload, deadline, lock=lock)
        if reply.status >= 300:
            raise self.error_for(reply)
        if not (key := _ticket_key(_json_body(reply))):
            raise DeliveryUnknownError(
                f"{self.server.name} answered {reply.status}, but named no ticket."
            )
        return key

    def error_text(self, reply: HttpReply) -> str:
        if reply.status == 200 and _login_failed(reply):
            return "but refused the login"
        messages = "; ".join(message.rstrip(".") for message in _error_messages(reply))
        return self.quote(messages or reply.message, 600)

    def fix_for(self, reply: HttpReply) -> str:
        fields, project = _field_errors(reply), self.settings.project
        rights = f"the account may browse {project} and create issues in it"
        if _login_failed(reply):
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


def _is_retry_of(current: Receipt, other: Receipt, now: float) -> bool:
    """Tell whether two receipts are for one incident, though `--since` moved the window."""
    if other.result is None and other.sent is None:
        return False
    if current.onset is not None and other.onset is not None:
        return current.began_with(other)
    return other.result is None and now < (other.sent or 0.0) + _RETRY_WINDOW_SECONDS


def _search_lag_error(doubt: str, sent: float) -> PublishError:
    wait = max(1.0, sent + MAX_SEARCH_LAG_SECONDS - time.time())
    return PublishError(
        f"{doubt}, which its search does not show yet.",
        f"A retry looks for it, and makes none for the next {duration(wait)}.",
        retryable=True,
        wait=wait,
    )


def ticket_fields(publication: Publication, settings: JiraSettings, mark: str) -> dict[str, Any]:
    """Return a ticket's fields. The description repeats the mark, as labels may be refused."""
    document = publication.document
    document = replace(
        document, closing=[*document.closing, DocumentLine(_label_for(mark), "Mark")]
    )
    configured = settings.fields.get("labels", [])
    labels = [
        *(configured if isinstance(configured, list) else [configured]),
        "opsagent",
        _label_for(mark),
    ]
    return settings.fields | {
        "project": {"key": settings.project},
        "issuetype": {"id" if settings.issue_type.isdecimal() else "name": settings.issue_type},
        "summary": _summary(f"{document.title} · {publication.report.scope.describe()}"),
        "description": _description(document, settings.is_cloud),
        "labels": labels,
    }


def _label_for(mark: str) -> str:
    return f"opsagent-{mark}"


def _summary(text: str) -> str:
    cuts = (one_line(text, limit) for limit in range(_MAX_SUMMARY_LENGTH, 0, -1))
    return next(cut for cut in cuts if utf16_length(cut) <= _MAX_SUMMARY_LENGTH)


def _description(document: Document, is_cloud: bool) -> object:
    for shorter in shorter_versions(document):
        description = _as_adf(shorter) if is_cloud else _as_wiki(shorter)
        # Count the JSON structure too, in case Jira Cloud does.
        if utf16_length(json.dumps(description, ensure_ascii=False)) <= _MAX_DESCRIPTION_LENGTH:
            break
    return description


def _as_adf(document: Document) -> _AdfNode:
    """Render for Jira Cloud, in the Atlassian Document Format, where text is never markup."""
    content = list(map(_adf_paragraph, document.opening))
    for heading, lines in document.sections.items():
        items = [{"type": "listItem", "content": [_adf_paragraph(line)]} for line in lines]
        content.append({"type": "heading", "attrs": {"level": 2}, "content": [_adf_text(heading)]})
        content.append({"type": "bulletList", "content": items})
    content += [{"type": "rule"}, *map(_adf_paragraph, document.closing)]
    return {"version": 1, "type": "doc", "content": content}


def _adf_paragraph(line: DocumentLine) -> _AdfNode:
    nodes = [_adf_text(f"{line.label}: ", {"type": "strong"})] if line.label else []
    # Jira rejects an empty text node or list item.
    if text := line.text_with_note + " " * bool(line.text_with_note and line.link):
        nodes.append(_adf_text(text))
    if line.link:
        nodes.append(_adf_text(line.link.text, {"type": "link", "attrs": {"href": line.link.url}}))
    return {"type": "paragraph", "content": nodes or [_adf_text(" ")]}


def _adf_text(text: str, mark: _AdfNode | None = None) -> _AdfNode:
    node: _AdfNode = {"type": "text", "text": text}
    return node | {"marks": [mark]} if mark else node


def _as_wiki(document: Document) -> str:
    """Render for Jira Data Center, in wiki markup."""
    blocks = list(map(_wiki_line, document.opening))
    for heading, lines in document.sections.items():
        blocks.append("\n".join([f"h2. {heading}", *(f"* {_wiki_line(line)}" for line in lines)]))
    return "\n\n".join([*blocks, "----", "\n".join(map(_wiki_line, document.closing))])


def _wiki_line(line: DocumentLine) -> str:
    label = line.label and f"*{escape_wiki(line.label)}:*"
    link = f"[{line.link.text}|{line.link.url.translate(_URL_BRACKETS)}]" if line.link else ""
    return " ".join(filter(None, [label, escape_wiki(line.text_with_note), link]))


def escape_wiki(text: str) -> str:
    """Escape markup as character references. A backslash in the text would undo a `\\` escape."""
    return _WIKI_MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)


def _json_body(reply: HttpReply) -> dict[str, Any]:
    try:
        answer = json.loads(reply.body_start)
    except (ValueError, RecursionError):
        return {}
    return answer if isinstance(answer, dict) else {}


def _ticket_key(issue: object) -> str | None:
    key = issue.get("key") if isinstance(issue, dict) else None
    return key if isinstance(key, str) and re.fullmatch(r"\w{1,80}-\d{1,18}", key) else None


def _field_errors(reply: HttpReply) -> dict[str, Any]:
    errors = _json_body(reply).get("errors")
    return errors if isinstance(errors, dict) else {}


def _error_messages(reply: HttpReply) -> list[str]:
    general = _json_body(reply).get("errorMessages")
    by_field = [f"{name}: {text}" for name, text in _field_errors(reply).items()]
    return [*map(str, general if isinstance(general, list) else []), *by_field]


def _login_failed(reply: HttpReply) -> bool:
    """Detect a failed login. Jira may answer 200 and search as an anonymous user."""
    reason = reply.headers.get("x-seraph-loginreason", "")
    return reply.status == 401 or bool(re.search("AUTHENTICAT(ED_FAILED|ION_DENIED)", reason))
