"""Recognises kubectl's output. Each file given to --from comes here, so this loads fast."""

import re
from typing import Literal

Format = Literal["json", "yaml", "describe", "table", "events"]

_PROMPT = r"(?:(?:.{0,80}\b(?:kubectl|oc|k) |Warning: |No resources found).*\n|[ \t\r]*\n)*"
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
    prompt = re.match(_PROMPT, opening[:4000])
    text = opening[prompt.end() if prompt else 0 :].lstrip()
    found = next((name for name, start in _OPENINGS.items() if re.match(start, text)), None)
    if found in ("json", "yaml") and ("audit.k8s.io" in text[:300] or not _KIND.search(text)):
        return None
    return found
