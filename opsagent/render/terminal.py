"""Formats a report or a dry run for a terminal."""

import io
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.style import Style
from rich.text import Text

from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import DryRun, Moment, PastIncident, Report
from opsagent.domain.signals import Signal, Subtype
from opsagent.render import shared
from opsagent.render.layout import Row, cited, plain_text, section
from opsagent.render.shared import safe_link
from opsagent.util.text import printable

_CONTENT_WIDTH = 90  # 100 columns, less the section titles
_FACTS_PER_SIMILAR_ROW = 3

WIDTH, _MIN_WIDTH, MAX_WIDTH = 100, 50, 120
_MAX_SCREEN_LINES = 39  # leaves one of 40 for the prompt
_FEW_FACTS = 4  # at or below this, blank lines are dropped before any more facts
# (facts, rows of each other list), largest first. The lists shrink before the evidence.
_SIZES = ((8, 4), (7, 4), (6, 3), (5, 3), (4, 2), (3, 2), (3, 1), (2, 1), (1, 1))
_BADGES = {
    Verdict.INCIDENT: "bold white on red",
    Verdict.HEALTHY: "bold black on green",
    Verdict.INCONCLUSIVE: "bold black on yellow",
    Verdict.OUT_OF_SCOPE: "bold reverse",
}
_ASCII_FALLBACKS = str.maketrans(
    dict(zip("▁▂▃▄▅▆▇·–×→…", [*"_.-=+*#|-x", "->", "..."], strict=True))
)


def as_text(
    document: Report | DryRun, verbose: bool, stream: TextIO, outcome: PastIncident | None = None
) -> str:
    """Render a report or a dry run with the colours and the width that suit `stream`."""
    console = console_for(stream)
    if isinstance(document, DryRun):
        return render_to_text(_dry_run_view(document), console)
    view = report_view(document, console.width, verbose)
    return render_to_text(Group(view, *section("Resolved", _resolution_rows(outcome))), console)


def console_for(stream: TextIO, max_width: int = MAX_WIDTH) -> Console:
    console = Console(file=stream)
    follows_screen = stream.isatty() or "COLUMNS" in os.environ
    console.width = max(_MIN_WIDTH, min(console.width, max_width)) if follows_screen else WIDTH
    return console


def render_to_text(view: RenderableType, console: Console) -> str:
    """Render a view to a string, with ASCII in place of symbols if the console lacks UTF-8."""
    with console.capture() as captured:
        console.print(view, crop=False)
    text = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    return text if console.encoding.startswith("utf") else text.translate(_ASCII_FALLBACKS)


def report_view(report: Report, width: int, verbose: bool) -> RenderableType:
    """Lay out a report. Unless `verbose`, lists are cut until it fits a screen of 100 by 40."""
    if verbose:
        return Group(_ReportLayout(report, width, None).view(), *_verbose_sections(report))
    ruler = Console(width=WIDTH, file=io.StringIO())

    def fits(size: tuple[int, int]) -> bool:
        lines = ruler.render_lines(_ReportLayout(report, WIDTH, *size).view())
        return len(lines) <= _MAX_SCREEN_LINES

    # Each trial takes about 10 ms.
    largest = _SIZES[bisect_left(_SIZES, True, hi=len(_SIZES) - 1, key=fits)]
    return _ReportLayout(report, width, *largest).view()


@dataclass(frozen=True)
class _ReportLayout:
    report: Report
    width: int
    max_facts: int | None  # None shows everything
    max_rows: int = 0

    def view(self) -> RenderableType:
        report = self.report
        if report.verdict is Verdict.OUT_OF_SCOPE:
            return Group(self._banner(), plain_text(report.summary))
        actions = [(plain_text(action.urgency, "bold"), cited(action)) for action in report.actions]
        brief_incident = self.max_facts is not None and report.verdict is Verdict.INCIDENT
        gaps = [
            [plain_text(gap.text, "yellow" if gap.degrades else "")]
            for gap in report.gaps
            if not gap.warning
            # In an incident, what a log sample may have missed is not worth a line.
            if not (brief_incident and gap.signal is Signal.LOG_PATTERN)
        ]
        warnings = [[plain_text(gap.text, "yellow")] for gap in report.gaps if gap.warning]
        failures = sum(gap.degrades for gap in report.gaps)
        path = shared.path(report)
        roomy = self.max_facts is None or self.max_facts > _FEW_FACTS
        return Group(
            self._banner(),
            cited(shared.conclusion(report), "bold"),
            plain_text(shared.window(report), "dim"),
            *([plain_text(checked, "dim")] if (checked := shared.coverage_summary(report)) else []),
            *([plain_text(shared.SIMULATED, "magenta")] if report.simulated else []),
            *section("Path", [[plain_text(path)]] if path else []),
            *section("Impact", self._cut([[cited(s)] for s in report.impact]), spaced=not path),
            *section("Timeline", self._timeline()),
            *section("Episodes", self._episodes()),
            *section("Evidence", self._evidence(), spaced=self.max_rows != 1),
            *section("Traces", self._traces(), spaced=self.max_facts is None),
            *section("Minor", self._minor()),
            *section(
                "Inferred",
                self._cut([[cited(line)] for line in shared.reasoning(report)]),
                spaced=self.max_rows != 1,
            ),
            *section("Follow-up", self._follow_ups()),
            *section("2nd view", [[cited(line)] for line in shared.second_opinion(report)]),
            *section(
                "Or else", self._cut([self._suspect(s) for s in shared.other_suspects(report)], 2)
            ),
            *section("Elsewhere", self._cut([self._suspect(s) for s in report.elsewhere])),
            *section(
                "Ruled out",
                self._cut([[cited(line)] for line in report.ruled_out]),
                spaced=roomy or not shared.reasoning(report),
            ),
            *section("Do", actions),
            *section("Runbook", self._runbooks(), spaced=self.max_facts is None),
            *section(
                "Similar", _similar_rows(report, self.max_facts), spaced=self.max_facts is None
            ),
            *section("Not seen", gaps[: min(failures, 2)] + self._cut(gaps[min(failures, 2) :], 1)),
            *section("Warning", warnings, spaced=not gaps),
            *([Text()] if roomy else []),
            plain_text(
                self._id_prefix() + shared.usage_summary(report) + self._verbose_hint(), "dim"
            ),
        )

    def _runbooks(self) -> list[Row]:
        rows: list[Row] = []
        for runbook in self.report.runbooks:
            rows.append([plain_text(runbook.place)])
            rows += [[Text(printable(runbook.text), "dim")]] * (self.max_facts is None)
        return rows

    def _id_prefix(self) -> str:
        return f"{self.report.id} · " if self.report.id else ""

    def _verbose_hint(self) -> str:
        more = ", its queries and links" if shared.links(self.report) else " and its queries"
        return "" if self.max_facts is None else f" · -v shows all the evidence{more}"

    def _banner(self) -> Text:
        report = self.report
        banner = Text.assemble(
            (f" {report.verdict.upper().replace('_', ' ')} ", _BADGES[report.verdict])
        )
        if report.degraded:
            banner.append(" ").append(" DEGRADED ", _BADGES[Verdict.INCONCLUSIVE])
        if report.suspects:
            banner.append(" ").append(plain_text(shared.describe_suspect(report.suspects[0])))
        return banner

    def _cut(self, rows: list[Row] | Sequence[Row], fewer: int = 0) -> list[Row]:
        kept = self._rows_to_keep(len(rows), fewer)
        return _with_count(rows[:kept], len(rows) - kept, "more")

    def _rows_to_keep(self, count: int, fewer: int) -> int:
        limit = max(1, self.max_rows - fewer)
        return count if self.max_facts is None or count <= limit + 1 else limit

    def _suspect(self, suspect: Suspect) -> Row:
        since = f" · from {self.report.scope.clock(suspect.onset)}" if suspect.onset else ""
        return [
            cited(
                Statement(text=shared.describe_suspect(suspect) + since, evidence=suspect.evidence)
            )
        ]

    def _timeline(self) -> list[Row]:
        """Return the timeline. Changes, the main alert and the last moment are never cut."""
        moments, clock = self.report.timeline, self.report.scope.clock
        changes = {f.id for f in self.report.evidence if f.change or f.subtype is Subtype.RARE_LINE}
        kept = _moment_of_first_alert(self.report)
        others = [m for m in moments[:-1] if changes.isdisjoint(m.evidence) and m is not kept]
        others.sort(key=lambda moment: moment.alert is not None)
        cut = others[self._rows_to_keep(len(others), 1) :]
        rows = [(plain_text(clock(m.time), "cyan"), cited(m)) for m in moments if m not in cut]
        return _with_count(rows, len(cut), "earlier")

    def _episodes(self) -> list[Row]:
        rows: list[Row] = [[cited(episode)] for episode in shared.episodes(self.report)]
        earlier = len(rows) - self._rows_to_keep(len(rows), 0)
        return _with_count(rows[earlier:], earlier, "earlier")

    def _traces(self) -> list[Row]:
        limit = None if self.max_facts is None else 1
        facts = self.report.evidence if self.max_facts is None else shared.key_evidence(self.report)
        return [
            (plain_text(fact.id, "dim"), plain_text(" ".join(fact.trace_ids[:limit])))
            for fact in shared.example_traces(facts)[:limit]
        ]

    def _evidence(self) -> list[Row]:
        report = self.report
        facts = (
            report.evidence
            if self.max_facts is None
            else shared.key_evidence(report)[: self.max_facts]
        )
        # The banner or the question already names the service that most rows are about.
        named = [suspect.who for suspect in report.suspects[:1]] or report.scope.services
        plain = len(named) == 1 and all(fact.who == named[0] for fact in facts)
        return [self._fact(fact, plain) for fact in facts]

    def _minor(self) -> list[Row]:
        facts = [] if self.max_facts is None else shared.minor_changes(self.report)
        return self._cut([self._fact(fact, plain=False) for fact in facts])

    def _follow_ups(self) -> list[Row]:
        facts = [] if self.max_facts is None else shared.model_written(self.report)
        return self._cut([self._fact(fact, plain=False) for fact in facts], 1)

    def _fact(self, fact: Evidence, plain: bool) -> Row:
        line = shared.sparkline(fact.curve, 16 if self.width >= WIDTH else 10)
        statement = plain_text(fact.statement if plain else f"{fact.who}: {fact.statement}")
        return (_linked_id(fact), Text(line, "red" if fact.abnormal else "green"), statement)


def _dry_run_view(run: DryRun) -> RenderableType:
    scope = run.scope
    services = ", ".join(scope.services) or "all"
    services += " (these alone decide the verdict)" if scope.confined else ""
    tasks = [
        (
            plain_text(task.id),
            plain_text(task.agent, "bold"),
            plain_text(task.error, "dim")
            if task.error
            else plain_text(task.instruction + _describe_dependencies(task.depends_on)),
        )
        for task in run.tasks
    ]
    return Group(
        *section("Question", [[plain_text(run.question)]], spaced=False),
        *section("Services", [[plain_text(services)]], spaced=False),
        *section("Window", [[plain_text(scope.describe())]], spaced=False),
        *section(
            "Baseline", [[plain_text(f"from {scope.clock(scope.baseline_start)}")]], spaced=False
        ),
        *section("Plan", tasks or [[plain_text("empty: the question is out of scope")]]),
        *section("Repairs", [[plain_text(repair)] for repair in run.repairs]),
        *section("Not seen", [[plain_text(gap.text)] for gap in run.gaps]),
    )


def _describe_dependencies(depends_on: tuple[str, ...]) -> str:
    return f" After {', '.join(depends_on)}." if depends_on else ""


def _similar_rows(report: Report, max_facts: int | None) -> list[Row]:
    """Return a line for each similar incident that fits, or all in full if there is no limit."""
    if max_facts is None:
        return [(plain_text(i.id, "cyan"), plain_text(_full_incident(i))) for i in report.similar]
    rows: list[Row] = []
    for incident in report.similar[: max(1, max_facts // _FACTS_PER_SIMILAR_ROW)]:
        line = plain_text(_brief_incident(incident, report))
        line.truncate(_CONTENT_WIDTH, overflow="ellipsis")
        rows.append([line])
    return rows


def _resolution_rows(incident: PastIncident | None) -> list[Row]:
    return [(plain_text(n, "bold"), plain_text(text)) for n, text in shared.resolution(incident)]


def _brief_incident(incident: PastIncident, report: Report) -> str:
    """Describe a past incident without repeating the banner, to leave room for its fix."""
    in_banner = [text for first in report.suspects[:1] for text in (first.who, first.kind)]
    extra = [text for text in (incident.service, incident.kind) if text and text not in in_banner]
    outcome = [f"{name}: {text}" for name, text in shared.resolution(incident)[-1:]]
    name = f"{incident.id} (simulated)" if report.simulated else incident.id
    return " · ".join([name, *extra, *(outcome or ["no fix recorded"])])


def _full_incident(incident: PastIncident) -> str:
    parts = (f"{name.capitalize()}: {text}" for name, text in shared.resolution(incident))
    return " · ".join([incident.summary, *parts])


def _with_count(rows: Sequence[Row], left_out: int, word: str) -> list[Row]:
    """Add '(+N more)' to the last row, since a line of its own would displace a fact."""
    if not left_out:
        return list(rows)
    *cells, last = rows[-1]
    assert isinstance(last, Text)
    return [*rows[:-1], [*cells, Text.assemble(last, (f" (+{left_out} {word})", "dim"))]]


def _moment_of_first_alert(report: Report) -> Moment | None:
    """Find the timeline row of the first alert. Alerts of one name may have several rows."""
    if not report.alerts:
        return None
    alert = report.alerts[0]
    named = [moment for moment in report.timeline if moment.alert == alert.name]
    begun = [moment for moment in named if moment.time <= alert.started]
    return next(iter(begun[-1:] or named), None)


def _linked_id(fact: Evidence) -> Text:
    """Return a fact's id as a terminal hyperlink. A pipe gets the bare id."""
    link = safe_link(fact.link)
    return Text.assemble((fact.id, Style(dim=True, underline=bool(link) or None, link=link)))


def _verbose_sections(report: Report) -> Iterator[RenderableType]:
    """Yield the sections that only -v shows."""
    cells = ((task.id, task.agent, task.status, f"{task.seconds:.2f} s") for task in report.tasks)
    tasks = [[plain_text(cell) for cell in row] for row in cells]
    notes = [(plain_text(n.by or "", "dim"), cited(n)) for n in report.notes if n.kind != "infers"]
    scores = [
        (plain_text("" if index else f"{suspect.who} {suspect.score:.2f}"), cited(step))
        for suspect in shared.scored_suspects(report)
        for index, step in enumerate(shared.score_steps(suspect))
    ]
    yield from section("Scores", scores)
    yield from section("Coverage", [[plain_text(why)] for why in shared.unchecked_reasons(report)])
    yield from section("Findings", notes)
    yield from section("Tasks", tasks)
    yield from section("Repairs", [[plain_text(repair)] for repair in report.repairs])
    logged = [(fact.id, fact.pattern.example) for fact in report.evidence if fact.pattern]
    examples = [(plain_text(id_, "dim"), plain_text(line)) for id_, line in logged]
    yield from section("Examples", examples)
    queries = [(fact.id, fact.query) for fact in report.evidence]
    queries += [("Alerts", query) for query in shared.alert_queries(report)]
    yield from _unwrapped_section("Queries", queries)
    yield from _unwrapped_section("Links", list(shared.links(report).items()))


def _unwrapped_section(title: str, rows: Sequence[tuple[str, str]]) -> Iterator[Text]:
    """Yield rows that are neither wrapped nor padded, so that they can be pasted."""
    if rows:
        yield Text(f"\n{title}", "bold")
    for name, text in rows:
        line = Text(printable(text), no_wrap=True, overflow="ignore")
        yield Text.assemble((f"{name:<4} ", "dim"), line, no_wrap=True, overflow="ignore")
