"""Keeps recent investigations in memory, so that a caller can ask for more about one."""

import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opsagent.app import investigation
from opsagent.app.runtime import Runtime
from opsagent.domain.briefs import (
    BriefReport,
    Facts,
    FullFact,
    brief_fact,
    brief_report,
    full_fact,
    not_seen,
)
from opsagent.domain.diagnosis import Suspect
from opsagent.domain.events import Listener
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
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
    scope: Scope
    suspects: Sequence[Suspect] = ()
    reported: Sequence[Evidence] = ()
    evidence: dict[str, Evidence] = field(default_factory=dict)  # by id, with what was added
    count: int = 0


class RecentInvestigations:
    """The latest investigations of a server. Nothing here is saved or published."""

    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}
        self._lock = threading.Lock()

    def investigate(self, runtime: Runtime, question: str, listener: Listener) -> BriefReport:
        report = investigation.investigate(runtime, question, listener=listener, caller_saves=True)
        by_id = {fact.id: fact for fact in report.evidence}
        kept = _Kept(report.scope, report.suspects, report.evidence, by_id, len(by_id))
        return brief_report(report, self._keep(kept), key_evidence(report))

    def measure(
        self,
        runtime: Runtime,
        name: str,
        id_: str | None,
        arguments: Mapping[str, object],
        listener: Listener,
    ) -> Facts:
        """Run one of `MEASUREMENTS` on an investigation's window, or else on the runtime's."""
        kept, opened = self._find(id_) if id_ else None, runtime.require_sources()
        request = runtime.request("", opened)
        if kept:
            request = replace(request, when=AskedTime(kept.scope.window, kept.scope.focus))
        known = (kept.suspects, kept.reported) if kept else ((), ())
        supervisor = runtime.supervisor(opened)
        scope, found, gaps = measure(
            supervisor, request, MEASUREMENTS[name], arguments, known, listener
        )
        kept = kept or _Kept(scope)
        facts = self._add(kept, found)
        hidden = facts[_MAX_FACTS_SHOWN:]
        return Facts(
            investigation=id_ or self._keep(kept),
            window=scope.describe(),
            evidence=tuple(map(brief_fact, facts[:_MAX_FACTS_SHOWN])),
            more_evidence=f"{hidden[0].id}-{hidden[-1].id}" if hidden else "",
            not_seen=not_seen(gaps),
        )

    def evidence(self, id_: str, fact_ids: Sequence[str]) -> list[FullFact]:
        kept, wanted = self._find(id_), [each.strip().upper() for each in fact_ids]
        if unknown := [each for each in wanted if each not in kept.evidence]:
            raise UsageError(
                f"That investigation has no evidence {one_line(unknown[0], 20)}.",
                f"Its ids run up to E{kept.count}.",
            )
        return [full_fact(kept.evidence[each], kept.scope) for each in wanted]

    def _add(self, kept: _Kept, found: Sequence[Evidence]) -> list[Evidence]:
        """Give each fact the investigation's next id."""
        with self._lock:
            numbers = range(kept.count + 1, kept.count + len(found) + 1)
            facts = [
                f.model_copy(update={"id": f"E{n}"}) for f, n in zip(found, numbers, strict=True)
            ]
            kept.count += len(facts)
            latest = [*kept.evidence.values(), *facts][len(kept.reported) :][-_MAX_FACTS_KEPT:]
            kept.evidence = {fact.id: fact for fact in (*kept.reported, *latest)}
        return facts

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
