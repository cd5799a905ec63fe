"""A description for Jira Data Center, in wiki markup."""

import re

from opsagent.publish.document import Document, DocumentLine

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
