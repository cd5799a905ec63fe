"""A description for Jira Cloud, in the Atlassian Document Format, where text is never markup."""

from typing import Any

from opsagent.publish.document import Document, DocumentLine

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
