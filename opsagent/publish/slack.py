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
from opsagent.publish.document import Document, DocumentLine, ever_shorter, length, title_of
from opsagent.render import shared
from opsagent.render.markdown import as_markdown
from opsagent.render.shared import as_json
from opsagent.settings.connections import SlackSettings, WebhookSettings
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line
from opsagent.util.units import MINUTE

_MAX_HEADER_LENGTH, _MAX_TEXT_LENGTH, _MAX_BLOCKS = 150, 3000, 50
# Not documented, but from about 13,000 Slack answers msg_blocks_too_long.
_MAX_MESSAGE_LENGTH = 12_000
_MAX_LINES = 8  # of a section; a channel is no place for more
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# mrkdwn has no escape for these, and reads them only at the edge of a word.
_STYLE = re.compile(r"`|(?<![^\W_])[*_~]|[*_~](?![^\W_])")
_LOOK_ALIKES = {"*": "∗", "_": "＿", "~": "∼", "`": "ˋ"}
# Where a zero-width space stops a mention or a link, even if Slack were to look for them.
_PARSED = re.compile(r"[@#](?=\w)|:(?=//)|\bwww(?=\.)", re.IGNORECASE)

_IN_SIGHT = 30 * MINUTE  # after which a message has scrolled away, and a new alert gets its own
_LOOK = "Look in the channel: the message is not sent twice on a guess."
_FIXES = {
    "channel_is_archived": "Unarchive the channel, or make a webhook for another.",
    "action_prohibited": "Ask the workspace's admin to let this webhook post.",
    "posting_to_general_channel_denied": "Make a webhook for another channel.",
}


def message_of(document: Document) -> dict[str, Any]:
    for shorter in ever_shorter(document, _MAX_LINES):
        blocks = _blocks(shorter)
        texts = [one["text"] for b in blocks for one in b.get("elements") or [b["text"]]]
        if (
            len(blocks) <= _MAX_BLOCKS
            and max(map(length, texts)) <= _MAX_TEXT_LENGTH
            and length(json.dumps(blocks, ensure_ascii=False)) <= _MAX_MESSAGE_LENGTH
        ):
            break
    conclusion = [
        _line(DocumentLine(one_line(one.text, 300), note=one.note)) for one in shorter.opening[:1]
    ]
    return {
        "text": " — ".join([_header(shorter.title), *conclusion]),  # what a notification shows
        "blocks": blocks,
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def escaped(text: str) -> str:
    unstyled = _STYLE.sub(lambda found: _LOOK_ALIKES[found[0]], text)
    return _PARSED.sub("\\g<0>\u200b", unstyled).translate(_ENTITIES)


def _blocks(document: Document) -> list[dict[str, Any]]:
    texts = _packed(map(_line, document.opening))
    for heading, lines in document.sections.items():
        texts += _packed([f"*{heading}*", *(f"• {_line(line)}" for line in lines)])
    title = {"type": "plain_text", "text": _header(document.title), "emoji": False}
    return [
        {"type": "header", "text": title},
        *({"type": "section", "text": _mrkdwn(text)} for text in texts),
        {"type": "context", "elements": [_mrkdwn(_line(line)) for line in document.closing]},
    ]


def _header(title: str) -> str:
    cuts = (escaped(one_line(title, most)) for most in range(_MAX_HEADER_LENGTH, 0, -1))
    return next(text for text in cuts if length(text) <= _MAX_HEADER_LENGTH)


def _mrkdwn(text: str) -> dict[str, Any]:
    return {"type": "mrkdwn", "text": text, "verbatim": True}


def _line(line: DocumentLine) -> str:
    label = line.label and f"*{escaped(line.label)}:*"
    link = f"<{line.link.url.translate(_ENTITIES)}|{line.link.text}>" if line.link else ""
    return " ".join(filter(None, [label, escaped(line.noted), link]))


def _packed(lines: Iterable[str]) -> list[str]:
    texts: list[str] = []
    for line in lines:
        if texts and length(f"{texts[-1]}\n{line}") <= _MAX_TEXT_LENGTH:
            texts[-1] += f"\n{line}"
        else:
            texts.append(line)
    return texts


class Slack(Destination[SlackSettings]):
    product, model = "Slack", SlackSettings

    def payload(self, parcel: Publication) -> Payload:
        return message_of(parcel.document)

    def why_no_news(self, parcel: Publication, claim: PublishLock) -> str | None:
        since = time.time() - _IN_SIGHT
        shown = (one for one in claim.kin if one.result is not None and (one.sent or 0) > since)
        if parcel.report.suspects and any(map(claim.receipt.began_with, shown)):
            return "the channel has just had a message about this cause"
        return None

    def deliver(
        self, parcel: Publication, claim: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        if claim.receipt.sent and not again:
            raise DeliveryUnknownError(
                f"An earlier message to {self.where} may have arrived.", _LOOK
            )
        try:
            reply = self.post(self.settings.endpoint, self.payload(parcel), deadline, once=claim)
        except DeliveryUnknownError as error:
            raise DeliveryUnknownError(
                f"{error.problem} The message may have arrived.", _LOOK
            ) from None
        if reply.status >= 300:
            raise self.refusal(reply)
        if reply.opening != "ok":
            claim.note_sent(None)
            raise PublishError(
                f"{self.where} did not answer as an incoming webhook does; it sent: "
                f"{self.words_of(reply) or 'nothing'}.",
                self.fix_for(reply),
            )
        return PublishResult()

    def leaves_doubt(self, reply: HttpReply) -> bool:
        """With these two Slack itself says that it failed; the others come from a gateway."""
        return reply.status >= 500 and reply.status not in (500, 503)

    def fix_for(self, reply: HttpReply) -> str:
        return _FIXES.get(reply.opening) or (
            f"Check {self.setting('url')}: the whole address of an incoming webhook that has not "
            "been revoked."
        )


class Webhook(Destination[WebhookSettings]):
    product, model = "Webhook", WebhookSettings

    def payload(self, parcel: Publication) -> Payload:
        report, outcome = parcel.report, parcel.outcome
        resolved = outcome if shared.resolution(outcome) else None
        # No key is `text`, which a chat's webhook would post with the mentions in its log lines.
        return {
            "schema_version": 1,
            "idempotency_key": self.mark(parcel),
            "title": one_line(title_of(report)),
            "link": parcel.page,
            "resolution": resolved and {"cause": resolved.cause, "fix": resolved.fix},
            "markdown": as_markdown(report, outcome),
            "report": json.loads(as_json(report)),
        }

    def deliver(
        self, parcel: Publication, claim: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        headers = {"Idempotency-Key": self.mark(parcel)}
        reply = self.post(self.settings.endpoint, self.payload(parcel), deadline, headers=headers)
        if reply.status >= 300:
            raise self.refusal(reply)
        return PublishResult()
