"""Builds the LogQL that is sent to Loki."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from opsagent.analysis.logs.access import DURATION, PROBE, STATUS, UNIT, AccessLayout
from opsagent.analysis.logs.layouts import LevelLayout, level_prefix
from opsagent.analysis.logs.levels import RULES, Level
from opsagent.domain.logs import LineFilter, LineKind
from opsagent.sources.matchers import alternatives, quoted

# The journal's labels, which call every line of standard output info.
PRIORITIES = ("priority", "priority_keyword")
# The first three letters of a label's value, for each level.
_LABEL_STARTS = {
    Level.ERROR: "err fat ftl cri pan dpa eme ale sev e f 0 1 2 3",
    Level.WARNING: "war wrn w 4",
    Level.INFO: "inf not i",
    Level.DEBUG: "deb dbg tra d",
}

# Go prints a class like [^"] by walking all of Unicode, and Loki prints each pattern many times a
# query. The walk stops at a letter whose other case is excluded, as K is by the kelvin sign.
_QUICK_NEGATION = r"[^\x{212A}"


class Levels(NamedTuple):
    """Where some streams state their level, if the general rules do not find it."""

    label: str = ""
    layout: LevelLayout | None = None

    def stages(self, kind: LineKind) -> Iterator[str]:
        """Yield the stages that put the level before each line."""
        if self.layout:
            yield f"| regexp {_pattern(self.layout.pattern)}"
            yield _prefixing({f".{name}": level for name, level in self.layout.groups.items()})
        elif self.label:
            trusted = self.label not in PRIORITIES
            if trusted and kind in (LineKind.ERROR, LineKind.TROUBLE):
                yield f'| {self.label}!~"(?i)info|debug|trace"'
            value = f"(trunc 3 (lower .{self.label}))"
            tests = {
                f"eq {value} {' '.join(map(quoted, starts.split()))}": level
                for level, starts in _LABEL_STARTS.items()
                if trusted or level >= Level.WARNING
            }
            yield _prefixing(tests)


def selector(matchers: Sequence[str]) -> str:
    return f"{{{', '.join(matchers)}}}"


def lines(
    matchers: Sequence[str],
    line_filter: LineFilter,
    levels: Levels | None = None,
    any_of: tuple[str, ...] = (),
) -> str:
    """Build the query for a filter's lines. They must also contain one of `any_of`, if given."""
    stages = [selector(matchers), *(levels.stages(line_filter.kind) if levels else ())]
    stages += [f"|= {quoted(text)}" for text in line_filter.contains]
    stages += [f"!= {quoted(text)}" for text in line_filter.excludes]
    # Unlike a matcher in the selector, this also reads structured metadata.
    stages += [f"| {name}={quoted(value)}" for name, value in line_filter.labels]
    stages += [_containing_any(any_of)] if any_of else []
    if line_filter.kind is not LineKind.ALL:
        rule = RULES[line_filter.kind]
        stages.append(_containing_any(rule.hints))
        stages += [f"|~ {_pattern(rule.pattern)}"] if rule.pattern else []
        stages += [f"!~ {_pattern(unless)}" for unless in rule.unless]
    return " ".join(stages)


def counts(
    by: Sequence[str],
    matchers: Sequence[str],
    line_filter: LineFilter,
    step: int,
    levels: Levels | None = None,
    any_of: tuple[str, ...] = (),
) -> str:
    selected = lines(matchers, line_filter, levels, any_of)
    return f"sum by ({', '.join(by)}) (count_over_time({selected} [{step}s]))"


def sizes(by: Sequence[str], matchers: Sequence[str], step: int) -> str:
    return f"sum by ({', '.join(by)}) (bytes_over_time({selector(matchers)} [{step}s]))"


def statuses(by: Sequence[str], matchers: Sequence[str], layout: AccessLayout, step: int) -> str:
    """Build the query that counts requests by the first digit of their status."""
    selected = _requests(matchers, layout)
    return f"sum by ({', '.join([*by, STATUS])}) (count_over_time({selected} [{step}s]))"


def durations(
    by: Sequence[str], matchers: Sequence[str], layout: AccessLayout, quantile: float, step: int
) -> str:
    assert layout.duration
    stages = f'| regexp {_pattern(layout.duration.pattern)} | {DURATION}!=""'
    if layout.duration.states_unit:
        stages += f' | label_format {DURATION}="{{{{.{DURATION}}}}}{{{{.{UNIT}}}}}"'
    value = f"duration({DURATION})" if layout.duration.states_unit else DURATION
    selected = f'{_requests(matchers, layout)} {stages} | unwrap {value} | __error__=""'
    return f"quantile_over_time({quantile}, {selected} [{step}s]) by ({', '.join(by)})"


@lru_cache(maxsize=16)
def _containing_any(texts: tuple[str, ...]) -> str:
    """Loki 2 has no `or` between texts, but every version turns this pattern into plain searches.

    Without the groups, Go would merge the texts' common starts, and Loki would run the pattern.
    """
    return "|~ " + quoted("|".join(f"({alternatives([text])})" for text in texts))


def _requests(matchers: Sequence[str], layout: AccessLayout) -> str:
    status = f'| regexp {_pattern(layout.status)} | {STATUS}!=""'
    return f"{selector(matchers)} !~ {_pattern(PROBE)} {status}"


def _prefixing(tests: Mapping[str, Level]) -> str:
    choices = "{{else ".join(f"if {test}}}}}{level_prefix(level)}" for test, level in tests.items())
    return f"| line_format `{{{{{choices}{{{{end}}}}{{{{__line__}}}}`"


def _pattern(expression: str) -> str:
    return quoted(expression.replace("[^", _QUICK_NEGATION))


def shards(series_by_value: Mapping[str, int], limit: int) -> list[str]:
    """Split label values into groups within the series limit, and return a regex for each."""
    groups: list[list[str]] = []
    room = 0
    for pattern, series in _prefix_patterns(series_by_value, "", limit):
        if series > room:
            groups.append([])
            room = limit
        groups[-1].append(pattern)
        room -= series
    return ["|".join(group) for group in groups]


def _prefix_patterns(
    values: Mapping[str, int], prefix: str, limit: int
) -> Iterator[tuple[str, int]]:
    # Loki refuses a pattern that matches the empty string.
    if prefix and sum(values.values()) <= limit:
        yield f"{alternatives([prefix])}(?s:.*)", sum(values.values())
        return
    longer: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for value, series in values.items():
        longer[value[: len(prefix) + 1]][value] = series
    for start, branch in sorted(longer.items()):
        if start == prefix:
            yield alternatives([prefix]), branch[prefix]
        else:
            yield from _prefix_patterns(branch, start, limit)
