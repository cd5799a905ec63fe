"""Keeps recent investigations in memory, so that a caller can ask for more about one."""

import re
import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opsagent.app import investigation
from opsagent.app.runtime import Runtime
from opsagent.domain.briefs import (
    BriefReport,
    Facts,
    FullFacts,
    brief_fact,
    brief_report,
    full_facts,
    id_ranges,
    not_seen,
)
from opsagent.domain.events import Listener
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import Report
from opsagent.errors import UsageError
from opsagent.render.shared import key_evidence
from opsagent.supervisor.measurements import Measurement, measure
from opsagent.timeparse.grammar import AskedTime
from opsagent.util.text import one_line

MAX_KEPT = 32
_MAX_FACTS_KEPT, _MAX_FACTS_SHOWN = 1000, 16

_METRICS, _TRACES = "metric-agent", "trace-agent"
MEASUREMENTS = {
    "breakdown": Measurement(
        ("break_down_metrics", "break_down_logs", "break_down_spans"),
        "metrics, logs or traces",
        (_METRICS,),
    ),
    "rare_lines": Measurement(("find_rare_lines",), "logs"),
    "search_logs": Measurement(("search_logs",), "logs"),
    "measure_metric": Measurement(("measure_metric",), "metrics"),
    "compare": Measurement(("compare",), "metrics", (_METRICS,)),
    "neighbours": Measurement(("get_neighbours",), "metrics", (_METRICS, _TRACES)),
}


@dataclass
class _Kept:
    report: Report
    evidence: dict[str, Evidence]  # by id, with what was added
    count: int


class RecentInvestigations:
    """The latest investigations of a server. Nothing here is saved or published."""

    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}
        self._lock = threading.Lock()

    def investigate(self, runtime: Runtime, question: str, listener: Listener) -> BriefReport:
        report = investigation.investigate(runtime, question, listener=listener, caller_saves=True)
        by_id = {fact.id: fact for fact in report.evidence}
        id_ = self._keep(_Kept(report, by_id, len(by_id)))
        return brief_report(report, id_, key_evidence(report))

    def measure(
        self,
        runtime: Runtime,
        name: str,
        id_: str,
        arguments: Mapping[str, object],
        listener: Listener,
    ) -> Facts:
        """Run one of `MEASUREMENTS` on an investigation's window and onset."""
        kept, opened = self._find(id_), runtime.require_sources()
        scope = kept.report.scope
        request = replace(runtime.request("", opened), when=AskedTime(scope.window, scope.focus))
        found, gaps = measure(
            runtime.supervisor(opened),
            request,
            MEASUREMENTS[name],
            arguments,
            kept.report,
            listener,
        )
        facts = self._add(kept, found)
        return Facts(
            investigation=id_,
            window=scope.describe(),
            evidence=tuple(map(brief_fact, facts[:_MAX_FACTS_SHOWN])),
            more_evidence=id_ranges(facts[_MAX_FACTS_SHOWN:]),
            not_seen=not_seen(gaps),
        )

    def evidence(self, id_: str, asked: Sequence[str]) -> FullFacts:
        """Return facts by their ids or ranges of ids. The id `not_seen` gives the report's gaps."""
        kept = self._find(id_)
        facts = {f.id: f for each in asked if each != "not_seen" for f in _named(each, kept)}
        gaps = kept.report.gaps if "not_seen" in asked else ()
        return full_facts(list(facts.values()), kept.report.scope, gaps)

    def _add(self, kept: _Kept, found: Sequence[Evidence]) -> list[Evidence]:
        """Number the facts. A known one keeps its id, or it would pass for a second proof."""
        with self._lock:
            known = {(f.who, f.statement, f.query): f for f in kept.evidence.values()}
            facts = {}
            for fact in found:
                if (key := (fact.who, fact.statement, fact.query)) not in known:
                    kept.count += 1
                    known[key] = fact.model_copy(update={"id": f"E{kept.count}"})
                facts[known[key].id] = known[key]
            reported = kept.report.evidence
            latest = [*(kept.evidence | facts).values()][len(reported) :][-_MAX_FACTS_KEPT:]
            kept.evidence = {fact.id: fact for fact in (*reported, *latest)}
        return list(facts.values())

    def _keep(self, kept: _Kept) -> str:
        id_ = secrets.token_hex(4)
        with self._lock:
            self._kept = dict([*self._kept.items(), (id_, kept)][-MAX_KEPT:])
        return id_

    def _find(self, id_: str) -> _Kept:
        with self._lock:
            if kept := self._kept.pop(id_, None):
                self._kept[id_] = kept  # one that is in use is dropped last
                return kept
        raise UsageError(
            f"No investigation with that id is known. The latest {MAX_KEPT} are kept.",
            "Call `investigate` again, and give the `investigation` from its result.",
        )


def _named(ids: str, kept: _Kept) -> list[Evidence]:
    """Return the facts that an id such as E4, or a range such as E4-E9, names."""
    if match := re.fullmatch(r"E([0-9]+)(?:-E?([0-9]+))?", ids.strip().upper()):
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1)
        if facts := [fact for fact in kept.evidence.values() if int(fact.id[1:]) in numbers]:
            return facts
    raise UsageError(
        f"That investigation has no evidence {one_line(ids, 20)}.",
        f"Its ids run up to E{kept.count}." if kept.count else "It has none.",
    )
