"""log-agent's tools."""

from datetime import datetime, time, timedelta
from functools import cached_property

from pydantic import Field

from opsagent.agents.base import Lead, OfService, Tool, ToolResult
from opsagent.agents.logs.agent import LogSweep
from opsagent.analysis.logs.events import read_events
from opsagent.analysis.logs.templates import Template, literals, mine
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineFilter, LineRequest, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.errors import ToolRefusedError
from opsagent.sources.protocols import LogSource
from opsagent.util.text import one_line
from opsagent.util.units import MINUTE, Span, counted, rfc3339

MAX_LINES = 100
_TEMPLATES_A_SEARCH = 3
_EXAMPLE_CHARACTERS = 200


class LogSearch(OfService):
    keyword: str = Field(default="", max_length=100, description="exact text, case-sensitive")
    start: str = Field(default="", description="HH:MM; default: the window")
    end: str = ""


class LogTools:
    def __init__(self, source: LogSource | None, lead: Lead) -> None:
        self._given, self._lead = source, lead
        self._surveyed: dict[str, list[Evidence]] = {}

    def all(self) -> list[Tool]:
        return [
            Tool(
                "get_error_stats",
                "A service's error lines and exceptions.",
                OfService,
                self._errors,
            ),
            Tool(
                "search_logs",
                "Find and count a service's lines with a keyword.",
                LogSearch,
                self._search,
            ),
            Tool(
                "get_log_patterns",
                "A closer look for new or surging lines.",
                OfService,
                self._patterns,
            ),
        ]

    @property
    def _source(self) -> LogSource:
        assert self._given, "with no source, the tools are only listed"
        return self._given

    @cached_property
    def _survey(self) -> LogSweep:
        if not (survey := LogSweep.open(self._source, self._lead.scope, self._lead.context)):
            raise ToolRefusedError("There are no log lines in the window.")
        return survey

    def _facts(self, asked: OfService) -> list[Evidence]:
        service = self._lead.service(asked.service)
        if service not in self._surveyed:
            self._surveyed[service] = list(self._survey.evidence(only=(service,)))
        return self._surveyed[service]

    def _errors(self, asked: OfService) -> ToolResult:
        return ToolResult([f for f in self._facts(asked) if f.signal is not Signal.LOG_PATTERN])

    def _patterns(self, asked: OfService) -> ToolResult:
        facts = [fact for fact in self._facts(asked) if fact.pattern]
        return ToolResult(facts, [_example(fact.pattern.example) for fact in facts if fact.pattern])

    def _search(self, asked: LogSearch) -> ToolResult:
        service, scope = self._lead.service(asked.service), self._lead.scope
        span = Span(
            _instant(asked.start, scope) or scope.start, _instant(asked.end, scope) or scope.end
        )
        if span.seconds <= 0:
            raise ToolRefusedError("The start must be before the end.")
        wanted = LineFilter(services=(service,), contains=(asked.keyword,))
        [found] = self._source.read([LineRequest(span, wanted, MAX_LINES)], self._lead.context)
        # Matched again after masking, or a search could guess at a secret letter by letter.
        if not (lines := [line for line in found if asked.keyword in line.text]):
            return ToolResult(remarks=["No line has that keyword."])
        narrow = mine(read_events(lines))[:_TEMPLATES_A_SEARCH]
        examples = [_example(template.events[0].line) for template in narrow]
        everything = list(dict.fromkeys([*lines, *self._siblings(service, narrow)]))
        found_first = {template.events[0].line for template in narrow}
        templates = [
            template
            for template in mine(read_events(everything))
            if any(event.line in found_first for event in template.events)
        ]
        read = f"Read {counted(len(lines), 'line')}{', the limit' * (len(found) == MAX_LINES)}."
        return ToolResult(list(self._survey.measure(templates, everything)), [*examples, read])

    def _siblings(self, service: str, templates: list[Template]) -> list[LogLine]:
        """Lines that share half of a template's words.

        Among matches alone, a keyword such as a user's name looks like a constant, and one user's
        share of a steady error like a new pattern.
        """
        halves = set()
        for longest in (
            fragments[0] for template in templates if (fragments := literals(template))
        ):
            words = longest.split(" ")
            halves |= {" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])}
        span = self._lead.scope.with_baseline
        requests = [
            LineRequest(span, LineFilter(services=(service,), contains=(half,)), MAX_LINES)
            for half in sorted(filter(None, halves))
        ]
        return [line for batch in self._source.read(requests, self._lead.context) for line in batch]


def _example(line: str) -> str:
    return f"e.g. {one_line(line, _EXAMPLE_CHARACTERS)}"


def _instant(text: str, scope: Scope) -> float | None:
    if not text:
        return None
    allowed = scope.with_baseline
    for moment in _readings(text.strip(), scope):
        instant = moment.replace(tzinfo=moment.tzinfo or scope.zone).timestamp()
        if allowed.start - MINUTE < instant < allowed.end + MINUTE:
            return min(max(instant, allowed.start), allowed.end)
    first, last = (rfc3339(t, scope.zone) for t in (allowed.start, allowed.end))
    raise ToolRefusedError("That time is unreadable or out of range.", f"Use {first} to {last}.")


def _readings(text: str, scope: Scope) -> list[datetime]:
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
