"""Compares a report with the known answer."""

import unicodedata
from collections.abc import Callable
from dataclasses import replace

from opsagent.domain.diagnosis import Kind, Suspect
from opsagent.domain.scorecard import CaseResult, ScoredSuspect
from opsagent.evaluation.asking import Attempt
from opsagent.evaluation.finding import Case
from opsagent.evaluation.labels import CaseAnswer
from opsagent.util.text import one_line


def mark(
    case: Case, answer: CaseAnswer | None, tried: Attempt, mask: Callable[[str], str]
) -> CaseResult:
    """A case whose answer cannot be read counts as a fault that was missed."""

    def shown(text: str) -> str:
        return one_line(mask(text))

    truth = answer.service if answer else None
    known = CaseResult(
        name=shown(case.name),
        folder=shown(case.folder),
        path=shown(str(case.path)),
        faulty=not answer or truth is not None,
        truth=truth and shown(truth),
        fault=shown(answer.fault) if answer and answer.fault else None,
        error=tried.error and shown(tried.error),
        seconds=tried.seconds,
    )
    if not (answer and (report := tried.report)):
        return known
    ranked = enumerate(report.suspects, 1)
    rank = next((n for n, suspect in ranked if truth and is_service(suspect, truth)), None)
    # The kind and the onset of the wrong service say nothing.
    cause = report.suspects[0] if rank == 1 else None
    kind = _kind_of(answer.fault)
    troubles = [g for g in report.gaps if g.degrades or g.broken_plugin or not report.has_data]
    return replace(
        known,
        question=shown(report.question),
        verdict=report.verdict,
        suspects=tuple(
            ScoredSuspect(shown(_name(s, truth)), s.kind, s.confidence) for s in report.suspects
        ),
        rank=rank,
        kind_right=cause.kind is kind if cause and kind else None,
        onset_error=cause.onset - answer.onset if cause and cause.onset and answer.onset else None,
        degraded=report.degraded,
        warnings=tuple(shown(gap.text) for gap in troubles),
        usage=report.usage,
    )


def is_service(suspect: Suspect, truth: str) -> bool:
    """A namespace before the name must agree, wherever the data has one."""
    *wanted, name = _folded(truth).split("/")
    *known, own = _folded(suspect.who).split("/")
    if name != own:
        return _folded(truth) == _folded(suspect.service)
    if not (known or "namespace" in suspect.labels):
        return True
    return {*wanted} <= {*known, *map(_folded, suspect.labels.values())}


def _folded(name: str) -> str:
    """Letter case, full-width letters and a closing full stop make no other service."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _name(suspect: Suspect, truth: str | None) -> str:
    """As fully as the truth is written, or a miss by namespace would look like a hit."""
    namespace = suspect.labels.get("namespace")
    if namespace and "/" in (truth or "") and "/" not in suspect.who:
        return f"{namespace}/{suspect.who}"
    return suspect.who


def _kind_of(fault: str | None) -> Kind | None:
    spelt = "-".join((fault or "").lower().replace("_", " ").split())
    return next((kind for kind in Kind if kind == spelt and kind is not Kind.UNKNOWN), None)
