"""Label matchers, quoting and status patterns for PromQL and LogQL."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from opsagent.errors import UsageError
from opsagent.util.text import one_line

_REGEX_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")

STRING_LITERAL = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`""")

_MATCHER = re.compile(r"\s*([A-Za-z_][\w.]*)\s*(=~|!~|!=|=)\s*(.*?)\s*", re.ASCII | re.DOTALL)

# Statuses of HTTP, gRPC and spans. PromQL and Python both match these in any letter case.
SUCCEEDED = "[12]..|304|0|ok|success(ful)?|informational|.*_ok|.*unset"
# A redirect is a failure only when it replaces the successes, as in a loop through a login page.
_REDIRECTED = re.compile("(?!304)3..|redirection", re.IGNORECASE)
# The protocol blames the caller, but a release that breaks logins gives the same statuses.
REJECTED = (
    "4..|client_error|1|cancell?ed|3|5|6|7|9|11|16|invalid_?argument|not_?found|already_?exists"
    "|permission_?denied|failed_?precondition|out_?of_?range|unauthenticated"
)
_OUTCOME_LABEL = re.compile(
    r"(?i)(?:^|[_.])(?:status|statuscode|code|result|outcome|success|failed|error|exception"
    r"|classification|disposition|verdict)(?:$|_(?:code|class|type|name)$)"
)


def quoted(text: str) -> str:
    """Return a string literal for PromQL or LogQL, which both use Go's syntax."""
    return json.dumps(text, ensure_ascii=False)


def any_of(label: str, values: Iterable[str]) -> str:
    """Return a matcher for exactly these values."""
    names = sorted(values)
    if len(names) == 1:
        return f"{label}={quoted(names[0])}"
    return f"{label}=~{quoted(alternatives(names))}"


def alternatives(values: Iterable[str]) -> str:
    """Return a regular expression for exactly these values."""
    return "|".join(_REGEX_SPECIAL.sub(r"\\\g<0>", value) for value in values)


class Matcher(NamedTuple):
    """A filter from `--label`, which is added to every query."""

    label: str
    operator: str
    value: str

    def __str__(self) -> str:
        return f"{self.label}{self.operator}{quoted(self.value)}"

    def or_absent(self) -> "Matcher":
        """Return a matcher that also lets through the series without the label."""
        pattern = self.value if "~" in self.operator else alternatives([self.value])
        if self.operator.startswith("="):
            return Matcher(self.label, "=~", f"(?:{pattern})?")
        # No pattern can exclude all that this one does except the empty value.
        return Matcher(self.label, "=~", ".*") if re.fullmatch(pattern, "") else self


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
    """Return the matchers whose label the source has. Any other would filter out everything."""
    return [str(matcher) for matcher in matchers if matcher.label in labels]


def unusable_notes(source: str, matchers: Sequence[Matcher], labels: Collection[str]) -> list[str]:
    """Return a gap's text for each matcher whose label the source lacks."""
    return [
        f"{source} has no label {matcher.label}, so {matcher} did not narrow it."
        for matcher in matchers
        if labels and matcher.label not in labels
    ]


def rejection_pattern(name: str) -> str:
    """Return the pattern of rejection statuses for a metric, label or protocol of this name."""
    # gRPC's 0 is a success. An HTTP proxy's 0 is a request that got no response.
    return REJECTED if "rpc" in name.lower() else f"{REJECTED}|0"


def is_redirect(status_labels: Mapping[str, str]) -> bool:
    return any(map(_REDIRECTED.fullmatch, status_labels.values()))


def is_outcome_label(label: str) -> bool:
    """Return whether a label's name suggests that it holds a status or result."""
    return bool(_OUTCOME_LABEL.search(label))
