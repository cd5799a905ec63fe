"""Recognises kubectl's output. Each file given to --from comes here, so this loads fast."""

import re
from collections.abc import Iterator
from typing import Literal

from opsagent.plugin import printable

Format = Literal["json", "yaml", "describe", "table", "events"]

_PROMPT = r"(?:(?:.{0,80}\b(?:kubectl|oc|k) |Warning: |No resources found).*\n|[ \t\r]*\n)*"
_FENCE = r"(?m)^ {0,8}(?:`{3,}|~{3,}) ?[\w-]* *$\n?"
_COMMAND = r"(?m)^(?=[$+%](?: |$)|(?:[^\s{][^\n]{0,60}[$#%>] |[#>] )?(?:kubectl|oc|k) [a-z-])"
_HEAD = 16_000  # characters, in which the output or its first fence must begin
# `get events | tail` cuts off the header.
EVENT_ROW = r"(?:([a-z\d-]+) {2,})?(\d[\w ()]*?) {2,}(Normal|Warning) {2,}(\w+) {2,}(\w+/\S+) +(.*)"
_OPENINGS: dict[Format, str] = {
    "json": r'\[?\s*\{\s*"(?:apiVersion|kind|items|metadata)"\s*:',
    "yaml": r"(?:(?:---|#)[^\n]*\n)*(?:- )?(?:apiVersion|kind|items):\s",
    "describe": r"Name:[ \t]+\S+\s*\n(?:Namespace|Roles|Labels|Selector|Priority|IsDefaultClass):",
    "table": r"(?:NAMESPACE {2,})?(?:NAME {2,}[A-Z][^\n]*\b(?:AGE|STATUS)\b|LAST SEEN {2,}TYPE)",
    "events": EVENT_ROW,
}
_KIND = re.compile(r'\bapiVersion"?\s*:\s*"?(?:v1|(?:apps|batch|[a-z.]+\.k8s\.io)/v\w+)\b')


def format_of(opening: str) -> Format | None:
    """Return the format of the text, which may begin with the command that printed it."""
    text = without_prompt(opening).lstrip()
    found = next((name for name, start in _OPENINGS.items() if re.match(start, text)), None)
    if found in ("json", "yaml") and ("audit.k8s.io" in text[:300] or not _KIND.search(text)):
        return None
    return found


def without_prompt(text: str) -> str:
    prompt = re.match(_PROMPT, text[:4000])
    return text[prompt.end() if prompt else 0 :]


def is_output(opening: str) -> bool:
    """Return whether a file begins with kubectl's output, or is Markdown that quotes some."""
    head = opening[:_HEAD]
    return any(map(format_of, _blocks(opening if re.search(_FENCE, head) else head)))


def sections(text: str) -> Iterator[str]:
    """Yield the output of each command, as people paste several into one file."""
    for block in _blocks(text):
        yield from filter(None, re.split(_COMMAND, block))


def _blocks(text: str) -> Iterator[str]:
    """Yield the text between Markdown's fences, without its colours and its indent."""
    text = printable(text) if "\x1b" in text else text
    for block in re.split(_FENCE, text) if "```" in text or "~~~" in text else [text]:
        indent = re.match(r"\n*( *)", block)
        yield re.sub(f"(?m)^{indent[1]}", "", block) if indent and indent[1] else block
