"""Which links may be shown. A plugin, or a stored report, can hold any text as one."""

import re
from urllib.parse import quote

from opsagent.util.text import MASK

# With no @ before the path, it holds no user or password.
_WEB = re.compile(r"((?ai:https?)://(?:[\w.%-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]+)?)([/?#]\S*)?")
# None of these can end a link in Markdown, HTML, Slack or a terminal.
_HARMLESS = "%/?#&=:,+@"


def safe_link(link: str | None) -> str | None:
    """A web address in plain ASCII. None for anything else, or one that was masked or cut."""
    if not (link and link.isprintable() and (found := _WEB.fullmatch(link))):
        return None
    if MASK.removesuffix("]") in link or link.endswith("…"):
        return None
    return quote(found[1], safe=":/[]%") + quote(found[2] or "", safe=_HARMLESS)
