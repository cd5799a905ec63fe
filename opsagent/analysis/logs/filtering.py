"""Applies a line filter here, as a server would."""

from opsagent.analysis.logs.levels import is_kind
from opsagent.domain.logs import LineFilter, LineKind, LogLine


def passes(line: LogLine, line_filter: LineFilter) -> bool:
    if line_filter.services and line.service not in line_filter.services:
        return False
    for text in line_filter.contains:
        if text not in line.text:
            return False
    return line_filter.kind is LineKind.ALL or is_kind(line.text, line_filter.kind)
