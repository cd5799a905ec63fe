"""The report for a terminal. Every string goes in as plain `Text`, so none is read as markup."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import DryRun, Moment, Report
from opsagent.domain.text import one_line, printable
from opsagent.render import shared

WIDTH, _NARROWEST, _WIDEST = 100, 50, 120
_SCREEN_LINES = 39  # and one for the prompt
_GUTTER = 9
_BADGES = {
    Verdict.INCIDENT: "bold white on red",
    Verdict.HEALTHY: "bold black on green",
    Verdict.INCONCLUSIVE: "bold black on yellow",
    Verdict.OUT_OF_SCOPE: "bold reverse",
}
_WITHOUT_UNICODE = str.maketrans(dict(zip("▁▂▃▄▅▆▇·–→…", [*"_.-=+*#|-", "->", "..."], strict=True)))
_Row = Sequence[RenderableType]


def as_text(document: Report | DryRun, verbose: bool, stream: TextIO) -> str:
    """With the colours and the width that suit the stream that it is meant for."""
    console = Console(file=stream)
    follows_screen = stream.isatty() or "COLUMNS" in os.environ
    console.width = max(_NARROWEST, min(console.width, _WIDEST)) if follows_screen else WIDTH
    if isinstance(document, DryRun):
        view = _dry_run_view(document)
    else:
        view = report_view(document, console.width, verbose)
    with console.capture() as captured:
        console.print(view, crop=False)
    text = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    return text if console.encoding.startswith("utf") else text.translate(_WITHOUT_UNICODE)


def report_view(report: Report, width: int, verbose: bool) -> RenderableType:
    """Without `verbose`, the longest lists are cut until it fits a screen 100 columns wide."""
    if verbose:
        return Group(_Layout(report, width, None).view(), *_queries(report))
    ruler = Console(width=WIDTH, file=io.StringIO())
    most = 8
    while most > 1 and len(ruler.render_lines(_Layout(report, WIDTH, most).view())) > _SCREEN_LINES:
        most -= 1
    return _Layout(report, width, most).view()


def _dry_run_view(run: DryRun) -> RenderableType:
    scope = run.scope
    services = ", ".join(scope.services) or "all"
    services += " (these alone decide the verdict)" if scope.confined else ""
    tasks = [
        (_text(t.id), _text(t.agent, "bold"), _text(t.instruction + _after(t.depends_on)))
        for t in run.tasks
    ]
    return Group(
        *_section("Question", [[_text(run.question)]], spaced=False),
        *_section("Services", [[_text(services)]], spaced=False),
        *_section("Window", [[_text(scope.describe())]], spaced=False),
        *_section("Baseline", [[_text(f"from {scope.clock(scope.baseline_start)}")]], spaced=False),
        *_section("Plan", tasks or [[_text("empty: the question is out of scope")]]),
        *_section("Repairs", [[_text(repair)] for repair in run.repairs]),
        *_section("Not seen", [[_text(gap.text)] for gap in run.gaps]),
    )


def _after(depends_on: tuple[str, ...]) -> str:
    return f" After {', '.join(depends_on)}." if depends_on else ""


@dataclass(frozen=True)
class _Layout:
    report: Report
    width: int
    most_facts: int | None  # None shows everything

    def view(self) -> RenderableType:
        report = self.report
        if report.verdict is Verdict.OUT_OF_SCOPE:
            return Group(self._banner(), _text(report.summary))
        actions = [(_text(a.urgency, "bold"), _cited(a)) for a in report.actions]
        gaps = [[_text(gap.text, "yellow" if gap.degrades else "")] for gap in report.gaps]
        failures = sum(gap.degrades for gap in report.gaps)
        return Group(
            self._banner(),
            _cited(shared.conclusion(report), "bold"),
            _text(shared.window(report), "dim"),
            *([_text(shared.SIMULATED, "magenta")] if report.simulated else []),
            *_section("Impact", self._cut([[_cited(one)] for one in report.impact])),
            *_section("Timeline", self._timeline()),
            *_section("Evidence", self._evidence()),
            *_section("Traces", self._traces(), spaced=self.most_facts is None),
            *_section("Minor", self._minor()),
            *_section("Inferred", self._cut([[_cited(one)] for one in shared.reasoning(report)])),
            *_section("Follow-up", self._follow_ups()),
            *_section("2nd view", [[_cited(one)] for one in shared.second_opinion(report)]),
            *_section("Or else", self._cut([self._suspect(s) for s in shared.rivals(report)], 2)),
            *_section("Elsewhere", self._cut([self._suspect(s) for s in report.elsewhere])),
            *_section("Ruled out", self._cut([[_cited(one)] for one in report.ruled_out])),
            *_section("Do", actions),
            *_section(
                "Not seen", gaps[: min(failures, 2)] + self._cut(gaps[min(failures, 2) :], 1)
            ),
            Text(),
            _text(shared.effort(report) + self._hint(), "dim"),
        )

    def _hint(self) -> str:
        return "" if self.most_facts is None else " · -v shows all the evidence and its queries"

    def _banner(self) -> Text:
        report = self.report
        banner = Text.assemble(
            (f" {report.verdict.upper().replace('_', ' ')} ", _BADGES[report.verdict])
        )
        if report.degraded:
            banner.append(" ").append(" DEGRADED ", _BADGES[Verdict.INCONCLUSIVE])
        if report.suspects:
            banner.append(" ").append(_text(shared.describe(report.suspects[0])))
        return banner

    def _cut(self, rows: list[_Row] | Sequence[_Row], fewer: int = 0) -> list[_Row]:
        if self.most_facts is None:
            return list(rows)
        most = max(1, (self.most_facts + 1) // 2 - fewer)
        if len(rows) <= most + 1:
            return list(rows)
        more = _text(f"and {len(rows) - most} more", "dim")
        return [*rows[:most], [*(Text() for _ in rows[0][1:]), more]]

    def _suspect(self, suspect: Suspect) -> _Row:
        since = f" · from {self.report.scope.clock(suspect.onset)}" if suspect.onset else ""
        return [_cited(Statement(text=shared.describe(suspect) + since, evidence=suspect.evidence))]

    def _timeline(self) -> list[_Row]:
        """The changes and the last moment are never cut."""
        moments, clock = self.report.timeline, self.report.scope.clock
        changes = {fact.id for fact in self.report.evidence if fact.change}
        rows = {m: (_text(clock(m.time), "cyan"), _cited(m)) for m in moments}
        others = [m for m in moments[:-1] if changes.isdisjoint(m.evidence)]
        cut = self._cut([rows[m] for m in others], 1)
        shown: dict[Moment, _Row] = {m: row for m, row in rows.items() if m not in others}
        shown |= zip(others, cut, strict=False)
        return [shown[m] for m in moments if m in shown]

    def _traces(self) -> list[_Row]:
        most = None if self.most_facts is None else 1
        facts = self.report.evidence if self.most_facts is None else shared.chain(self.report)
        return [
            (_text(fact.id, "dim"), _text(" ".join(fact.trace_ids[:most])))
            for fact in shared.example_traces(facts)[:most]
        ]

    def _evidence(self) -> list[_Row]:
        report = self.report
        facts = (
            report.evidence if self.most_facts is None else shared.chain(report)[: self.most_facts]
        )
        # The banner or the question already names the service that most rows are about.
        named = [suspect.who for suspect in report.suspects[:1]] or report.scope.services
        plain = len(named) == 1 and all(fact.who == named[0] for fact in facts)
        return [self._fact(fact, plain) for fact in facts]

    def _minor(self) -> list[_Row]:
        facts = [] if self.most_facts is None else shared.minor_changes(self.report)
        return self._cut([self._fact(fact, plain=False) for fact in facts])

    def _follow_ups(self) -> list[_Row]:
        facts = [] if self.most_facts is None else shared.model_written(self.report)
        return self._cut([self._fact(fact, plain=False) for fact in facts], 1)

    def _fact(self, fact: Evidence, plain: bool) -> _Row:
        line = shared.sparkline(fact.curve, 16 if self.width >= WIDTH else 10)
        statement = _text(fact.statement if plain else f"{fact.who}: {fact.statement}")
        return _text(fact.id, "dim"), Text(line, "red" if fact.abnormal else "green"), statement


def _queries(report: Report) -> Iterator[RenderableType]:
    tasks = [
        (_text(t.id), _text(t.agent), _text(t.status), _text(f"{t.seconds:.2f} s"))
        for t in report.tasks
    ]
    notes = [(_text(n.by or "", "dim"), _cited(n)) for n in report.notes if n.kind != "infers"]
    yield from _section("Findings", notes)
    yield from _section("Tasks", tasks)
    yield from _section("Repairs", [[_text(repair)] for repair in report.repairs])
    examples = [
        (_text(f.id, "dim"), _text(f.pattern.example)) for f in report.evidence if f.pattern
    ]
    yield from _section("Examples", examples)
    if report.evidence:
        yield Text("\nQueries", "bold")
    for fact in report.evidence:
        # Neither folded nor padded, so that it can be pasted.
        query = Text(printable(fact.query), no_wrap=True, overflow="ignore")
        yield Text.assemble((f"{fact.id:<4} ", "dim"), query, no_wrap=True, overflow="ignore")


def _section(title: str, rows: Sequence[_Row], spaced: bool = True) -> Iterator[RenderableType]:
    if not rows:
        return
    grid = Table.grid(padding=(0, 1))
    grid.add_column(width=_GUTTER, no_wrap=True, style="bold")
    for _ in rows[0][:-1]:
        grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for index, row in enumerate(rows):
        grid.add_row(Text("" if index else title), *row)
    if spaced:
        yield Text()
    yield grid


def _text(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def _cited(statement: Statement, style: str = "") -> Text:
    backing = f" [{shared.backing(statement)}]" if statement.evidence else ""
    return Text.assemble(_text(statement.text, style), (backing, "dim"))
