"""Self-contained HTML pages: a report with its charts, and the list of stored reports."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple
from zoneinfo import ZoneInfo

from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.plan import TaskRecord
from opsagent.domain.report import DryRun, Moment, PastIncident, Report
from opsagent.domain.signals import DETAILS, SYMPTOMS
from opsagent.render import shared
from opsagent.render.charts import Chart, Drawing, build_chart, build_sparkline
from opsagent.render.language import in_its_language, language, say, say_count
from opsagent.store.incidents import HistoryEntry
from opsagent.util.text import printable
from opsagent.util.units import Span, duration, quantity
from opsagent.version import __version__

if TYPE_CHECKING:
    from jinja2 import Environment

_MAX_LEADING_CHARTS = 12  # the rest come after the reasoning
_MAX_NORMAL_CHARTS = 6
_MAX_FACTS_PER_NODE = 3

# Allows only what the pages need.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'"
)


def as_html(document: Report | DryRun, outcome: PastIncident | None = None) -> str:
    """Render a report or a dry run as one page that loads nothing else."""
    if isinstance(document, DryRun):
        return _render("plan.html", run=document, scope=document.scope)
    with in_its_language(document) as report:
        page, resolution = _ReportPage(report), shared.resolution(outcome)
        return _render(
            "report.html", report=report, scope=report.scope, page=page, resolution=resolution
        )


def index_html(
    entries: Sequence[HistoryEntry], zone: ZoneInfo, waiting: int, older: str | None
) -> str:
    """Render the list of stored reports, with relative links to `reports/ID.html` and `.json`.

    `waiting` is the number of alerts with no report yet, and `older` the URL of the next page.
    """
    rows = [(entry, datetime.fromtimestamp(entry.began, zone)) for entry in entries]
    return _render("index.html", rows=rows, zone=zone.key, waiting=waiting, older=older)


class _EvidenceChart(NamedTuple):
    fact: Evidence
    chart: Chart | None


class _PathNode(NamedTuple):
    """A service on the call path, with its main facts."""

    name: str
    facts: list[Evidence]


class _TaskBar(NamedTuple):
    """A task's start and duration, in percent of the run."""

    task: TaskRecord
    left: float
    width: float


@dataclass(frozen=True)
class _ReportPage:
    """Selects and orders what the templates show of a report."""

    report: Report

    @cached_property
    def facts(self) -> dict[str, Evidence]:
        return {fact.id: fact for fact in self.report.evidence}

    @cached_property
    def links(self) -> dict[str, str]:
        return shared.links(self.report)

    @property
    def top_suspect(self) -> Suspect | None:
        return next(iter(self.report.suspects), None)

    @property
    def title(self) -> str:
        report = self.report
        if self.top_suspect and report.verdict is Verdict.INCIDENT:
            return f"{self.top_suspect.who}: {say(self.top_suspect.kind).replace('-', ' ')}"
        if report.verdict is Verdict.OUT_OF_SCOPE:
            return "Not investigated"
        if not report.has_data:
            return say("No data to judge from")
        return say("No incident found" if report.verdict is Verdict.HEALTHY else "No clear cause")

    @property
    def incident_duration(self) -> str:
        """The time from the onset to the recovery, or else to the end of the window."""
        if not ((suspect := self.top_suspect) and suspect.onset):
            return ""
        return duration(max(0.0, (suspect.ended or self.report.scope.end) - suspect.onset))

    @cached_property
    def figures(self) -> list[_EvidenceChart]:
        """A chart for each abnormal fact, key facts first. A healthy report shows normal ones."""
        report, key_facts = self.report, shared.key_evidence(self.report)
        symptoms_first = sorted(report.evidence, key=lambda fact: fact.signal not in SYMPTOMS)
        ordered = {fact.id: fact for fact in (*key_facts, *symptoms_first)}.values()
        facts = [fact for fact in ordered if fact.abnormal and not fact.change]
        # A breakdown or a single line is not a series.
        facts = [fact for fact in facts if fact.curve or fact.subtype not in DETAILS]
        if report.verdict is Verdict.HEALTHY or not facts:
            normal = [fact for fact in key_facts if fact.curve and not fact.abnormal]
            facts = normal[:_MAX_NORMAL_CHARTS] + facts
        # The alert that was asked about leads, even if its value stayed normal.
        given = {alert.name for alert in report.alerts if not alert.query}
        asked = [f for f in report.evidence if f.threshold and f.threshold.alert in given]
        return list(map(self._chart_for, [*asked, *(f for f in facts if f not in asked)]))

    @property
    def leading_figures(self) -> list[_EvidenceChart]:
        return self.figures[:_MAX_LEADING_CHARTS]

    @property
    def further_figures(self) -> list[_EvidenceChart]:
        return self.figures[_MAX_LEADING_CHARTS:]

    @property
    def charts(self) -> list[Chart]:
        return [figure.chart for figure in self.figures if figure.chart]

    @cached_property
    def charted(self) -> set[str]:
        return {figure.fact.id for figure in self.figures if figure.chart}

    @property
    def path(self) -> list[_PathNode]:
        """The call path. Callers show their symptoms first, and the suspect its key facts."""
        nodes = []
        for name in self.top_suspect.path if self.top_suspect else ():
            facts = [fact for fact, _ in self.figures if fact.who == name and fact.abnormal]
            facts = [fact for fact in facts if not fact.threshold]
            is_suspect = self.top_suspect and name == self.top_suspect.who
            facts.sort(key=lambda f: (bool(f.pattern), not is_suspect and f.signal not in SYMPTOMS))
            facts = [fact for fact in facts if self.level_change(fact)]
            nodes.append(_PathNode(name, facts[:_MAX_FACTS_PER_NODE]))
        return nodes

    @cached_property
    def queries(self) -> dict[str, list[Evidence]]:
        """Each distinct query, with the facts that came from it."""
        by_query = defaultdict(list)
        for fact in self.report.evidence:
            by_query[fact.query].append(fact)
        return dict(by_query)

    @property
    def bars(self) -> list[_TaskBar]:
        timed = [(task, task.offset_seconds or 0.0) for task in self.report.tasks]
        percent = (max(start + task.seconds for task, start in timed) or 1) / 100
        return [
            _TaskBar(task, round(start / percent, 1), round(task.seconds / percent, 1))
            for task, start in timed
        ]

    def citation(self, ids: Sequence[str]) -> list[tuple[str, Evidence | None]]:
        """Split a citation such as 'E1, E4–E7' into pieces, each with the fact that it names."""
        pieces = re.split(r"(E\d+)", shared.citation(ids))
        return [(piece, self.facts.get(piece)) for piece in pieces if piece]

    def moment_class(self, moment: Moment) -> str:
        """Return the CSS class that colours a moment in the timeline."""
        if moment.alert:
            return "alert"
        if not (facts := [self.facts[id_] for id_ in moment.evidence if id_ in self.facts]):
            return "plain"
        if any(fact.change for fact in facts):
            return "change"
        suspects = (*self.report.suspects, *self.report.elsewhere)
        if any(
            suspect.ended == moment.time and facts[0].id in suspect.evidence for suspect in suspects
        ):
            return "recovery"
        return "onset" if moment.time < self.report.scope.end else "plain"

    @staticmethod
    def level_change(fact: Evidence) -> str:
        levels = (level for level in (fact.before, fact.during) if level is not None)
        return " → ".join(dict.fromkeys(quantity(level, fact.unit) for level in levels))

    @staticmethod
    def spark(fact: Evidence) -> Drawing | None:
        return build_sparkline(fact)

    def _chart_for(self, fact: Evidence) -> _EvidenceChart:
        suspects = [
            suspect
            for suspect in (*self.report.suspects, *self.report.elsewhere)
            if fact.id in suspect.evidence or fact.who in (suspect.who, *suspect.affects)
        ]
        trigger = next((self.facts.get(s.trigger) for s in suspects if s.trigger), None)
        ongoing = bool(suspects) and not suspects[0].ended
        scope, dated = self.report.scope, (*self.report.suspects[:1], *suspects)
        spans = [Span(s.onset, s.ended or scope.end) for s in dated if s.onset]
        own = Span(fact.onset or scope.start, fact.ended or scope.end)
        incident = next(filter(own.overlaps, spans), None)
        return _EvidenceChart(fact, build_chart(fact, scope, trigger, ongoing, incident))


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("opsagent.render"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable_value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(
        policy=CONTENT_SECURITY_POLICY,
        version=__version__,
        shared=shared,
        counted=say_count,
        say=say,
        language=language,
    )
    return environment


def _printable_value(value: object) -> object:
    """Remove the characters that reorder or hide text, which HTML escaping leaves in."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text else value
