"""The matchers that --label adds to every query."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opsagent.errors import UsageError
from opsagent.sources.quoting import quoted
from opsagent.util.text import one_line

_MATCHER = re.compile(r"\s*([A-Za-z_][\w.]*)\s*(=~|!~|!=|=)\s*(.*?)\s*", re.ASCII | re.DOTALL)


class Matcher(NamedTuple):
    label: str
    operator: str
    value: str

    def __str__(self) -> str:
        return f"{self.label}{self.operator}{quoted(self.value)}"


def read_matcher(text: str) -> Matcher:
    fix = "Write it as env=prod, env!=dev, team=~'pay|cart' or team!~'test.*'."
    if not (match := _MATCHER.fullmatch(text)):
        raise UsageError(f"--label {one_line(text, 80)!r} is not a label filter.", fix)
    label, operator, value = match.groups()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        value = value[1:-1]
    if "~" in operator:
        try:
            re.compile(value)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"--label {label} has a wrong pattern: {error}.", fix) from None
    return Matcher(label.replace(".", "_"), operator, value)


def usable(matchers: Sequence[Matcher], labels: Collection[str]) -> list[str]:
    """A source without the label is read whole, as the filter would leave nothing of it."""
    return [str(matcher) for matcher in matchers if matcher.label in labels]


def unusable_notes(source: str, matchers: Sequence[Matcher], labels: Collection[str]) -> list[str]:
    return [
        f"{source} has no label {matcher.label}, so {matcher} did not narrow it."
        for matcher in matchers
        if labels and matcher.label not in labels
    ]
