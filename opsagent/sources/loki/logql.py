"""Every LogQL form that is sent."""

from collections.abc import Sequence

from opsagent.analysis.logs.levels import RULES
from opsagent.domain.logs import LineFilter, LineKind
from opsagent.sources.quoting import quoted


def selector(matchers: Sequence[str]) -> str:
    return f"{{{', '.join(matchers)}}}"


def lines(matchers: Sequence[str], line_filter: LineFilter) -> str:
    stages = [selector(matchers), *(f"|= {quoted(text)}" for text in line_filter.contains)]
    if line_filter.kind is not LineKind.ALL:
        rule = RULES[line_filter.kind]
        # The plain substrings come first: they spare the regex nearly every line.
        stages.append("|= " + " or ".join(map(quoted, rule.hints)))
        stages.append(f"|~ {quoted(rule.pattern)}")
        stages += [f"!~ {quoted(unless)}" for unless in rule.unless]
    return " ".join(stages)


def counts(by: Sequence[str], matchers: Sequence[str], line_filter: LineFilter, step: int) -> str:
    return f"sum by ({', '.join(by)}) (count_over_time({lines(matchers, line_filter)} [{step}s]))"


def sizes(by: Sequence[str], matchers: Sequence[str], step: int) -> str:
    return f"sum by ({', '.join(by)}) (bytes_over_time({selector(matchers)} [{step}s]))"
