"""The tools that log-agent offers to its model."""

from dataclasses import replace
from datetime import datetime, time, timedelta
from functools import cached_property
from itertools import pairwise

from pydantic import Field

from opsagent.agents.base import Lead, OfService, Tool, ToolResult
from opsagent.agents.digging import BreakdownArguments, Trouble, looked_up
from opsagent.agents.logs.breakdown import LogBreakdown
from opsagent.agents.logs.rare_lines import RareLines
from opsagent.agents.logs.sampling import counting_grid
from opsagent.agents.logs.sweep import LogSweep
from opsagent.analysis.logs.events import read_events
from opsagent.analysis.logs.templates import Template, constant_fragments, mine_templates
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineFilter, LineRequest, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.errors import ToolRefusedError
from opsagent.sources.protocols import LogSource
from opsagent.util.text import excerpt, one_line
from opsagent.util.units import MINUTE, Span, Unit, counted, rfc3339

_MAX_SEARCH_LINES = 100
_MAX_SEARCH_TEMPLATES = 3
_MAX_LINE_LENGTH = 600


class LogSearchArguments(OfService):
    keyword: str = Field(default="", max_length=100, description="exact text, case-sensitive")
    start: str = Field(default="", description="HH:MM; default: the window")
    end: str = ""


class LogTools:
    def __init__(self, source: LogSource | None, lead: Lead) -> None:
        self._optional_source, self._lead = source, lead
        self._facts_by_service: dict[str, list[Evidence]] = {}

    def all(self) -> list[Tool]:
        errors = "A service's error lines and exceptions."
        search = "Count a service's lines with a keyword, and show some."
        patterns = "A closer look for new or surging lines."
        split = "Which value of a log field (tenant, route, version) holds a service's harm."
        rare = "Lines just before the onset that are not logged otherwise, such as a flag."
        return [
            Tool("get_error_stats", errors, OfService, self._errors),
            Tool("search_logs", search, LogSearchArguments, self._search),
            Tool("get_log_patterns", patterns, OfService, self._patterns),
            Tool("break_down_logs", split, BreakdownArguments, self._break_down),
            Tool("find_rare_lines", rare, OfService, self._rare_lines),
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
        facts = [fact for fact in self._facts(arguments) if fact.signal is not Signal.LOG_PATTERN]
        return ToolResult(facts or [self._nothing(arguments, "it has no lines in the window")])

    def _patterns(self, arguments: OfService) -> ToolResult:
        facts = [fact for fact in self._facts(arguments) if fact.pattern]
        lines = [
            self._line(f.service, f.pattern.example, None, f.query) for f in facts if f.pattern
        ]
        nothing = self._nothing(arguments, "none of its lines is new or surging")
        return ToolResult([*facts, *lines[:_MAX_SEARCH_TEMPLATES]] or [nothing])

    def _break_down(self, arguments: BreakdownArguments) -> ToolResult:
        trouble = Trouble.of(self._lead, self._lead.service(arguments.service), arguments.of)
        facts = LogBreakdown(self._source, trouble, self._lead.context).facts()
        since = self._lead.scope.clock(trouble.during.start)
        text = f"no value of a log field holds a change in its {trouble.signal} from {since}"
        return ToolResult(facts or [self._nothing(arguments, text)])

    def _rare_lines(self, arguments: OfService) -> ToolResult:
        lead, service = self._lead, self._lead.service(arguments.service)
        onset = Trouble.of(lead, service).during.start
        facts = RareLines(self._source, (service,), onset, lead.scope, lead.context).facts()
        text = f"no rare line was found in the minutes before {lead.scope.clock(onset)}"
        return ToolResult(facts or [self._nothing(arguments, text)])

    def _nothing(self, arguments: OfService, statement: str) -> Evidence:
        wanted = LineFilter(services=(self._lead.service(arguments.service),))
        query = self._source.count_query(wanted, MINUTE)
        return looked_up(wanted.services[0], "log lines", statement, query)

    def _line(self, service: str, text: str, at: float | None, query: str) -> Evidence:
        when = f" at {datetime.fromtimestamp(at, self._lead.scope.zone):%H:%M:%S}" if at else ""
        statement = f"logged{when}: {excerpt(text, _MAX_LINE_LENGTH)}"
        return looked_up(service, "log line", statement, query).model_copy(update={"onset": at})

    def _search(self, arguments: LogSearchArguments) -> ToolResult:
        service, scope = self._lead.service(arguments.service), self._lead.scope
        start, end = _parse_time(arguments.start, scope), _parse_time(arguments.end, scope)
        span = Span(start or scope.start, end or scope.end)
        if span.seconds <= 0:
            raise ToolRefusedError("The start must be before the end.")
        wanted = LineFilter(services=(service,), contains=(arguments.keyword,))
        # A source returns a span's earliest lines, which may all be from before the trouble.
        onset = Trouble.of(self._lead, service).during.start
        edges = [span.end, *[onset] * (span.start < onset < span.end), span.start]
        limit = _MAX_SEARCH_LINES // (len(edges) - 1)
        requests = [LineRequest(Span(a, b), wanted, limit) for b, a in pairwise(edges)]
        batches = self._source.read(requests, self._lead.context)
        # Match again after masking, or a search could guess a secret letter by letter.
        lines = [line for batch in batches for line in batch if arguments.keyword in line.text]
        is_plain = len(lines) == sum(map(len, batches))
        is_cut = any(len(batch) == limit for batch in batches)
        count = self._keyword_count(wanted, span, len(lines), is_plain, is_cut)
        if not lines:
            return ToolResult([count])
        narrow = mine_templates(read_events(lines))[:_MAX_SEARCH_TEMPLATES]
        first = [next((e for e in t.events if e.time >= onset), t.events[0]) for t in narrow]
        everything = list(dict.fromkeys([*lines, *self._similar_lines(service, narrow)]))
        first_lines = {event.line for event in first}
        templates = [
            template
            for template in mine_templates(read_events(everything))
            if any(event.line in first_lines for event in template.events)
        ]
        examples = [self._line(service, event.line, event.time, count.query) for event in first]
        # A line that was never logged before is not "steady", even if it is too rare to surge.
        rates = [f for f in self._sweep.measure(templates, everything) if f.moved or f.before]
        return ToolResult([count, *examples, *rates])

    def _keyword_count(
        self, wanted: LineFilter, span: Span, read: int, is_plain: bool, is_cut: bool
    ) -> Evidence:
        """Count the lines with the keyword. If masking hides it in any, only those read count."""
        scope, [service], [keyword] = self._lead.scope, wanted.services, wanted.contains
        between = f"from {scope.clock(span.start)} to {scope.clock(span.end)}"
        count, earlier = read, ""
        if read and is_plain:
            grid, step = counting_grid(scope.with_baseline)
            [counts] = self._source.count(grid, step, [wanted], self._lead.context)
            steps = counts.by_service.get(service, {})
            if is_cut:
                count = sum(n for at, n in steps.items() if span.start - step < at < span.end)
            if span.start - scope.baseline_start >= MINUTE:
                before = sum(n for at, n in steps.items() if at + step <= span.start)
                earlier = f", and {before:,} from {scope.clock(scope.baseline_start)} until then"
        having = f' with "{one_line(keyword)}"' if keyword else ""
        text = f"it logged {counted(count, 'line')}{having} {between}{earlier}"
        mask = self._lead.context.mask  # a recording stores the filter, which may hold a secret
        query = self._source.count_query(replace(wanted, contains=(mask(keyword),)), MINUTE)
        fact = looked_up(service, "lines with a keyword", mask(text), query)
        return fact.model_copy(update={"during": count, "unit": Unit.COUNT})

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
