"""Shortens a document until a service will take it. Every section stays, and says what it lost."""

import re
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple
from urllib.parse import quote

from opsagent.publish.document import Document, DocumentLine, DocumentLink
from opsagent.util.text import one_line

# With its line, a link must fit one section of a Slack message.
_MAX_URL_LENGTH = 2000
_MAX_NOTE_LENGTH = 60


class _SizeLimits(NamedTuple):
    lines: int  # of a section
    characters: int  # of a line
    links: int  # in all the sections


# The last fits every service, even if each character takes six to escape.
_ROOMS = [
    _SizeLimits(20, 4000, 20),
    _SizeLimits(12, 1000, 12),
    _SizeLimits(8, 400, 8),
    _SizeLimits(6, 400, 4),
    _SizeLimits(6, 300, 2),
    _SizeLimits(4, 200, 1),
    _SizeLimits(3, 120, 0),
    _SizeLimits(1, 80, 0),
]


def ever_shorter(document: Document, most_lines: int = 20) -> Iterator[Document]:
    """Each line of these is one line of printable text, and each link is safe in any markup."""
    for room in _ROOMS:
        yield _within(document, room._replace(lines=min(room.lines, most_lines)))


def length(text: str) -> int:
    """As Java and JavaScript count: an emoji is two."""
    return len(text.encode("utf-16-le")) // 2


def _within(document: Document, room: _SizeLimits) -> Document:
    links = count()

    def cut(line: DocumentLine, may_link: bool = True) -> DocumentLine:
        text, note = one_line(line.text, room.characters), one_line(line.note, _MAX_NOTE_LENGTH)
        return DocumentLine(
            text, one_line(line.label), note, _safe(line.link) if may_link else None
        )

    def shortened(lines: list[DocumentLine]) -> list[DocumentLine]:
        kept = [
            cut(one, bool(one.link) and next(links) < room.links) for one in lines[: room.lines]
        ]
        lost = len(lines) - len(kept)
        return [*kept, DocumentLine(f"and {lost:,} more in the full report")] if lost else kept

    return Document(
        one_line(document.title),
        [line for line in map(cut, document.opening) if line.noted or line.link],
        {heading: shortened(lines) for heading, lines in document.sections.items()},
        list(map(cut, document.closing)),
    )


def _safe(link: DocumentLink | None) -> DocumentLink | None:
    if not (link and re.match(r"https?://", link.url, re.IGNORECASE)):
        return None
    # The brackets of an IPv6 host are the only ones that must stay as they are.
    origin = re.match(r"\w+://\[[0-9A-Fa-f:.]+\]|", link.url)
    start = origin.end() if origin else 0
    url = link.url[:start] + quote(link.url[start:], safe="%/:?#&=+,;@", errors="replace")
    return (
        DocumentLink(link.text, url) if len(url.replace("&", "&amp;")) <= _MAX_URL_LENGTH else None
    )
