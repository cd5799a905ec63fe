"""Reads a change's kind and versions out of what people write."""

import re

from opsagent.plugin import ChangeKind

_KINDS = {
    ChangeKind.RELEASE: r"(?:re)?deploy\w*|release[ds]?|roll(?:ed|ing)?[ _-]?(?:out|back)"
    r"|upgraded?|revert(?:ed)?|hotfix|canary|version|image|发布|部署|回滚",
    ChangeKind.CONFIGURATION: r"(?:re)?config\w*|settings?|(?:feature[ _-]?)?flags?|配置",
    ChangeKind.SCALING: r"(?:auto)?scal(?:e[ds]?|ing)|replicas|扩容|缩容",
    ChangeKind.RESTART: r"restart\w*|reboot\w*|重启",
    ChangeKind.COMMIT: r"commit|merged?|push(?:ed)?",
}
_REMEDY = re.compile(
    r"(?i)(?<![a-z])(roll(ed|ing)?[ _-]?back|revert(ed|s)?|hot[ _-]?fix)(?![a-z])|回滚"
)
_VERSION = r"(?<![\w.])(?:v\d+(?:\.\d+)*|\d+(?:\.\d+)+)(?:[-+]\w+(?:\.\w+)*)*(?![\w%])"
_COUNT = r"(?<![\w.:-])\d+(?![\w:%]|\.\d)"
_COMMIT = re.compile(r"(?<![\w-])(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,40}(?![\w-])")
_FORMERLY = re.compile(r"(?i)\b(from|was|previous(ly)?|replac(es|ing))\W+(version\W+)?$")
_ARROW = re.compile(r"\s*(->|=>|→|to\b)")
_A_MEASURE = re.compile(r"\s*(m?s|sec\w*|min\w*|h|hours?|[KMG]i?B)\b")


def kind_in(text: str) -> ChangeKind | None:
    """That of the first word that names one."""
    found = [
        (match.start(), kind)
        for kind, words in _KINDS.items()
        if (match := re.search(rf"(?<![a-z])(?:{words})(?![a-z])", text.lower()))
    ]
    return min(found)[1] if found else None


def is_remedy(*texts: str | None) -> bool:
    return any(_REMEDY.search(text or "") for text in texts)


def versions_in(text: str, kind: ChangeKind) -> tuple[str | None, str | None]:
    """The new one and the old one; of scaling, the numbers of replicas."""
    new = old = None
    for match in re.finditer(_COUNT if kind is ChangeKind.SCALING else _VERSION, text):
        if _A_MEASURE.match(text, match.end()):
            continue
        if _FORMERLY.search(text[: match.start()][-40:]) or _ARROW.match(text, match.end()):
            old = old or match[0]
        else:
            new = new or match[0]
    # In "deployed 1.2 to production", nothing follows the "to".
    if old and not new and not re.search(r"(?i)\bfrom\b", text):
        return old, None
    return new, old


def commit_in(text: str) -> str | None:
    return match[0] if (match := _COMMIT.search(text)) else None
