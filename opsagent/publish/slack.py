"""Publishes to Slack and to a plain webhook."""

import json
import re
import time
from collections.abc import Iterable
from typing import Any

from opsagent.http.errors import HttpReply
from opsagent.publish.base import (
    DeliveryUnknownError,
    Destination,
    Payload,
    Publication,
    PublishError,
    PublishLock,
    PublishResult,
)
from opsagent.publish.document import (
    Document,
    DocumentLine,
    shorter_versions,
    title_of,
    utf16_length,
)
from opsagent.render import shared
from opsagent.render.markdown import as_markdown
from opsagent.render.shared import as_json
from opsagent.settings.connections import SlackSettings, WebhookSettings
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line
from opsagent.util.units import MINUTE

_MAX_HEADER_LENGTH, _MAX_TEXT_LENGTH, _MAX_BLOCKS = 150, 3000, 50
# Not documented: Slack answers msg_blocks_too_long from about 13,000 characters.
_MAX_MESSAGE_LENGTH = 12_000
_MAX_SECTION_LINES = 8  # per section, to keep the message readable in a channel
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# mrkdwn cannot escape these, so they become look-alikes. It reads them only at a word's edge.
_STYLE_MARKS = re.compile(r"`|(?<![^\W_])[*_~]|[*_~](?![^\W_])")
_LOOK_ALIKES = {"*": "∗", "_": "＿", "~": "∼", "`": "ˋ"}
# A zero-width space after these keeps Slack from making a mention or a link.
_MENTION_OR_LINK = re.compile(r"[@#](?=\w)|:(?=//)|www(?=\.)", re.IGNORECASE)

# After this long a message has scrolled away, so a new alert gets a message of its own.
_REPEAT_AFTER_SECONDS = 30 * MINUTE
_CHECK_CHANNEL = "Look in the channel. It is not sent again automatically."
_FIX_BY_ERROR = {
    "channel_is_archived": "Unarchive the channel, or make a webhook for another.",
    "action_prohibited": "Ask the workspace's admin to let this webhook post.",
    "posting_to_general_channel_denied": "Make a webhook for another channel.",
}


class Slack(Destination[SlackSettings]):
    """A Slack incoming webhook, which cannot be asked what it has received."""

    product, model = "Slack", SlackSettings

    def payload(self, publication: Publication) -> Payload:
        return slack_message(publication.document)

    def reason_to_skip(self, publication: Publication, lock: PublishLock) -> str | None:
        since = time.time() - _REPEAT_AFTER_SECONDS
        delivered = (other for other in lock.related if other.result is not None)
        recent = (other for other in delivered if (other.sent or 0) > since)
        if publication.report.suspects and any(map(lock.receipt.began_with, recent)):
            return "the channel has just had a message about this cause"
        return None

    def send(
        self, publication: Publication, lock: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        if lock.receipt.sent and not again:
            raise DeliveryUnknownError(
                f"An earlier message to {self.where} may have arrived.", _CHECK_CHANNEL
            )
        try:
            reply = self.post(self.settings.endpoint, self.payload(publication), deadline, lock)
        except DeliveryUnknownError as error:
            raise DeliveryUnknownError(
                f"{error.problem} The message may have arrived.", _CHECK_CHANNEL
            ) from None
        if reply.status >= 300:
            raise self.error_for(reply)
        if reply.body_start != "ok":
            lock.note_sent(None)
            raise PublishError(
                f"{self.where} did not answer as an incoming webhook does; it sent: "
                f"{self.error_text(reply) or 'nothing'}.",
                self.fix_for(reply),
            )
        return PublishResult()

    def is_delivery_unknown(self, reply: HttpReply) -> bool:
        """500 and 503 are Slack saying that it failed. Any other 5xx comes from a gateway."""
        return reply.status >= 500 and reply.status not in (500, 503)

    def fix_for(self, reply: HttpReply) -> str:
        return _FIX_BY_ERROR.get(reply.body_start) or (
            f"Check {self.setting('url')}: the whole address of an incoming webhook that has not "
            "been revoked."
        )


class Webhook(Destination[WebhookSettings]):
    """Any receiver of JSON. It gets the report at least once, with an idempotency key."""

    product, model = "Webhook", WebhookSettings

    def payload(self, publication: Publication) -> Payload:
        report, outcome = publication.report, publication.outcome
        resolved = outcome if shared.resolution(outcome) else None
        # There is no `text` key: a chat webhook would post it, with any mentions in log lines.
        return {
            "schema_version": 1,
            "idempotency_key": self.mark(publication),
            "title": one_line(title_of(report)),
            "link": publication.page,
            "resolution": resolved and {"cause": resolved.cause, "fix": resolved.fix},
            "markdown": as_markdown(report, outcome),
            "report": json.loads(as_json(report)),
        }

    def send(
        self, publication: Publication, lock: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        # The receiver knows an older release's attempt by the key that it was sent with.
        key = (lock.old_receipt or lock.receipt).mark
        payload = self.payload(publication) | {"idempotency_key": key}
        headers = {"Idempotency-Key": key}
        reply = self.post(self.settings.endpoint, payload, deadline, headers=headers)
        if reply.status >= 300:
            raise self.error_for(reply)
        return PublishResult()


def slack_message(document: Document) -> dict[str, Any]:
    """Return the longest version of the document that fits in a Slack message."""
    for shorter in shorter_versions(document, _MAX_SECTION_LINES):
        blocks = _blocks(shorter)
        texts = [
            part["text"] for block in blocks for part in block.get("elements") or [block["text"]]
        ]
        if (
            len(blocks) <= _MAX_BLOCKS
            and max(map(utf16_length, texts)) <= _MAX_TEXT_LENGTH
            and utf16_length(json.dumps(blocks, ensure_ascii=False)) <= _MAX_MESSAGE_LENGTH
        ):
            break
    conclusion = [
        _mrkdwn_line(DocumentLine(one_line(line.text, 300), note=line.note))
        for line in shorter.opening[:1]
    ]
    return {
        "text": " — ".join([_header(shorter.title), *conclusion]),  # what a notification shows
        "blocks": blocks,
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _blocks(document: Document) -> list[dict[str, Any]]:
    texts = _pack_lines(map(_mrkdwn_line, document.opening))
    for heading, lines in document.sections.items():
        texts += _pack_lines([f"*{heading}*", *(f"• {_mrkdwn_line(line)}" for line in lines)])
    title = {"type": "plain_text", "text": _header(document.title), "emoji": False}
    return [
        {"type": "header", "text": title},
        *({"type": "section", "text": _mrkdwn(text)} for text in texts),
        {"type": "context", "elements": [_mrkdwn(_mrkdwn_line(line)) for line in document.closing]},
    ]


def _header(title: str) -> str:
    cuts = (_escape_mrkdwn(one_line(title, limit)) for limit in range(_MAX_HEADER_LENGTH, 0, -1))
    return next(text for text in cuts if utf16_length(text) <= _MAX_HEADER_LENGTH)


def _mrkdwn(text: str) -> dict[str, Any]:
    return {"type": "mrkdwn", "text": text, "verbatim": True}


def _mrkdwn_line(line: DocumentLine) -> str:
    label = line.label and f"*{_escape_mrkdwn(line.label)}:*"
    link = f"<{line.link.url.translate(_ENTITIES)}|{line.link.text}>" if line.link else ""
    return " ".join(filter(None, [label, _escape_mrkdwn(line.text_with_note), link]))


def _escape_mrkdwn(text: str) -> str:
    unstyled = _STYLE_MARKS.sub(lambda match: _LOOK_ALIKES[match[0]], text)
    return _MENTION_OR_LINK.sub("\\g<0>\u200b", unstyled).translate(_ENTITIES)


def _pack_lines(lines: Iterable[str]) -> list[str]:
    """Join lines into as few section texts as the length limit allows."""
    texts: list[str] = []
    for line in lines:
        if texts and utf16_length(f"{texts[-1]}\n{line}") <= _MAX_TEXT_LENGTH:
            texts[-1] += f"\n{line}"
        else:
            texts.append(line)
    return texts
