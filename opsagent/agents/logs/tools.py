"""The tools that log-agent offers to its model."""

from datetime import datetime, time, timedelta
from functools import cached_property

from pydantic import Field

from opsagent.agents.base import Lead, OfService, Tool, ToolResult
from opsagent.agents.logs.agent import LogSweep
from opsagent.analysis.logs.events import read_events
from opsagent.analysis.logs.templates import Template, constant_fragments, mine_templates
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineFilter, LineRequest, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.errors import ToolRefusedError
from opsagent.sources.protocols import LogSource
from opsagent.util.text import one_line
from opsagent.util.units import MINUTE, Span, counted, rfc3339

_MAX_SEARCH_LINES = 100
_MAX_SEARCH_TEMPLATES = 3
_MAX_EXAMPLE_LENGTH = 200


class _LogSearchArguments(OfService):
    keyword: str = Field(default="", max_length=100, description="exact text, case-sensitive")
    start: str = Field(default="", description="HH:MM; default: the window")
    end: str = ""


class LogTools:
    def __init__(self, source: LogSource | None, lead: Lead) -> None:
        self._optional_source, self._lead = source, lead
        self._facts_by_service: dict[str, list[Evidence]] = {}

    def all(self) -> list[Tool]:
        errors = "A service's error lines and exceptions."
        search = "Find and count a service's lines with a keyword."
        patterns = "A closer look for new or surging lines."
        return [
            Tool("get_error_stats", errors, OfService, self._errors),
            Tool("search_logs", search, _LogSearchArguments, self._search),
            Tool("get_log_patterns", patterns, OfService, self._patterns),
        ]

    @property
    def _source(self) -> LogSource:
        assert self._optional_source, "with no source, the tools are only listed"
        return self._optional_source

    @cached_property
    def _sweep(self) -> LogSweep:
        if not (sweep := LogSweep.open(self._source, self._lead.scope, self._lead.context)):
            raise ToolRefusedError("There are no log lines in the window.")
        return sweep

    def _facts(self, arguments: OfService) -> list[Evidence]:
        service = self._lead.service(arguments.service)
        if service not in self._facts_by_service:
            self._facts_by_service[service] = list(self._sweep.evidence(only=(service,)))
        return self._facts_by_service[service]

    def _errors(self, arguments: OfService) -> ToolResult:
        return ToolResult([f for f in self._facts(arguments) if f.signal is not Signal.LOG_PATTERN])

    def _patterns(self, arguments: OfService) -> ToolResult:
        facts = [fact for fact in self._facts(arguments) if fact.pattern]
        return ToolResult(facts, [_example(fact.pattern.example) for fact in facts if fact.pattern])

    def _search(self, arguments: _LogSearchArguments) -> ToolResult:
        service, scope = self._lead.service(arguments.service), self._lead.scope
        start, end = _parse_time(arguments.start, scope), _parse_time(arguments.end, scope)
        span = Span(start or scope.start, end or scope.end)
        if span.seconds <= 0:
            raise ToolRefusedError("The start must be before the end.")
        wanted = LineFilter(services=(service,), contains=(arguments.keyword,))
        request = LineRequest(span, wanted, _MAX_SEARCH_LINES)
        [matches] = self._source.read([request], self._lead.context)
        # Match again after masking, or a search could guess a secret letter by letter.
        if not (lines := [line for line in matches if arguments.keyword in line.text]):
            return ToolResult(remarks=["No line has that keyword."])
        narrow = mine_templates(read_events(lines))[:_MAX_SEARCH_TEMPLATES]
        examples = [_example(template.events[0].line) for template in narrow]
        everything = list(dict.fromkeys([*lines, *self._similar_lines(service, narrow)]))
        first_lines = {template.events[0].line for template in narrow}
        templates = [
            template
            for template in mine_templates(read_events(everything))
            if any(event.line in first_lines for event in template.events)
        ]
        limit_note = ", the limit" if len(matches) == _MAX_SEARCH_LINES else ""
        summary = f"Read {counted(len(lines), 'line')}{limit_note}."
        return ToolResult(list(self._sweep.measure(templates, everything)), [*examples, summary])

    def _similar_lines(self, service: str, templates: list[Template]) -> list[LogLine]:
        """Fetch lines that share half of a template's words.

        Among the matches alone, a keyword such as a user's name looks like a constant, so one
        user's share of a steady error would look like a new pattern.
        """
        halves = set()
        for longest in (
            fragments[0] for template in templates if (fragments := constant_fragments(template))
        ):
            words = longest.split(" ")
            halves |= {" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])}
        span = self._lead.scope.with_baseline
        requests = [
            LineRequest(span, LineFilter(services=(service,), contains=(half,)), _MAX_SEARCH_LINES)
            for half in sorted(filter(None, halves))
        ]
        return [line for batch in self._source.read(requests, self._lead.context) for line in batch]


def _example(line: str) -> str:
    return f"e.g. {one_line(line, _MAX_EXAMPLE_LENGTH)}"


def _parse_time(text: str, scope: Scope) -> float | None:
    if not text:
        return None
    allowed = scope.with_baseline
    for moment in _possible_times(text.strip(), scope):
        instant = moment.replace(tzinfo=moment.tzinfo or scope.zone).timestamp()
        if allowed.start - MINUTE < instant < allowed.end + MINUTE:
            return min(max(instant, allowed.start), allowed.end)
    first, last = (rfc3339(t, scope.zone) for t in (allowed.start, allowed.end))
    raise ToolRefusedError("That time is unreadable or out of range.", f"Use {first} to {last}.")


def _possible_times(text: str, scope: Scope) -> list[datetime]:
    """Return what `text` may mean: a full timestamp, or a clock time on the last two days."""
    try:
        moment = datetime.fromisoformat(text)
        return [moment] if 2000 <= moment.year < 3000 else []
    except ValueError:
        pass
    try:
        clock = time.fromisoformat(text.rpartition(" ")[2].zfill(5))
    except ValueError:
        return []
    last_day = datetime.fromtimestamp(scope.end, scope.zone).date()
    return [datetime.combine(last_day - timedelta(days=back), clock) for back in (0, 1)]
