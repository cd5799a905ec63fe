"""Every LogQL form that is sent."""

from collections.abc import Sequence

from opsagent.analysis.logs.levels import RULES
from opsagent.domain.logs import LineFilter, LineKind
from opsagent.sources.quoting import quoted

# Go prints a class like [^"] by walking all of Unicode, and Loki prints each pattern many times a
# query. It stops at a letter that has an excluded twin, and the kelvin sign is the twin of K.
_QUICK_NEGATION = r"[^\x{212A}"


def selector(matchers: Sequence[str]) -> str:
    return f"{{{', '.join(matchers)}}}"


def lines(matchers: Sequence[str], line_filter: LineFilter, level_label: str = "") -> str:
    """With `level_label`, each line gets its level in front, where the rules look for it."""
    stages = [selector(matchers)]
    if level_label and line_filter.kind in (LineKind.ERROR, LineKind.TROUBLE):
        stages.append(f'| {level_label}!~"(?i)info|debug|trace"')
    if level_label:
        prefix = f"{{{{if .{level_label}}}}}{{{{upper .{level_label}}}}} {{{{end}}}}"
        stages.append(f'| line_format "{prefix}{{{{__line__}}}}"')
    stages += [f"|= {quoted(text)}" for text in line_filter.contains]
    if line_filter.kind is not LineKind.ALL:
        rule = RULES[line_filter.kind]
        stages.append("|= " + " or ".join(map(quoted, rule.hints)))
        stages += [f"|~ {_pattern(rule.pattern)}"] if rule.pattern else []
        stages += [f"!~ {_pattern(unless)}" for unless in rule.unless]
    return " ".join(stages)


def _pattern(expression: str) -> str:
    return quoted(expression.replace("[^", _QUICK_NEGATION))


def counts(
    by: Sequence[str],
    matchers: Sequence[str],
    line_filter: LineFilter,
    step: int,
    level_label: str = "",
) -> str:
    unfiltered = line_filter.kind is LineKind.ALL and not line_filter.contains
    selected = lines(matchers, line_filter, "" if unfiltered else level_label)
    return f"sum by ({', '.join(by)}) (count_over_time({selected} [{step}s]))"


def sizes(by: Sequence[str], matchers: Sequence[str], step: int) -> str:
    return f"sum by ({', '.join(by)}) (bytes_over_time({selector(matchers)} [{step}s]))"
