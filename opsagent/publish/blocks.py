"""The document as a Slack message, in which only our own text is markup."""

import json
import re
from collections.abc import Iterable
from typing import Any

from opsagent.publish.document import Document, DocumentLine
from opsagent.publish.fitting import ever_shorter, length
from opsagent.util.text import one_line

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
