"""Every LogQL form that is sent."""

from opsagent.analysis.logs.levels import RULES
from opsagent.domain.logs import LineFilter, LineKind
from opsagent.sources.quoting import any_of, quoted


def lines(label: str, line_filter: LineFilter) -> str:
    services = any_of(label, line_filter.services) if line_filter.services else f'{label}=~".+"'
    stages = [f"{{{services}}}", *(f"|= {quoted(text)}" for text in line_filter.contains)]
    if line_filter.kind is not LineKind.ALL:
        rule = RULES[line_filter.kind]
        # The plain substrings come first: they spare the regex nearly every line.
        stages.append("|= " + " or ".join(map(quoted, rule.hints)))
        stages.append(f"|~ {quoted(rule.pattern)}")
        stages += [f"!~ {quoted(unless)}" for unless in rule.unless]
    return " ".join(stages)


def counts(label: str, line_filter: LineFilter, step: int) -> str:
    return f"sum by ({label}) (count_over_time({lines(label, line_filter)} [{step}s]))"
