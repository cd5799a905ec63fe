"""Finds recordings, and describes the recorded run. Every run imports this, so keep it light."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opsagent.domain.diagnosis import Tolerances
from opsagent.domain.evidence import Alert, Call, Gap
from opsagent.domain.scope import Scope
from opsagent.errors import UsageError
from opsagent.util.units import Span

MANIFEST_FILE = "opsagent-recording.json"
ANSWERS_FILE = "opsagent-answers.jsonl.gz"
CASE_FILE = "case.json"  # the known answer, for `opsagent eval`; no investigation may read it


def find_recording(paths: Sequence[Path]) -> Path | None:
    """Return the recording's folder, if the paths name one. It must be the only input."""
    folder = next(filter(None, map(_folder_of, paths)), None)
    if folder and any(
        os.path.realpath(_folder_of(p) or p) != os.path.realpath(folder) for p in paths
    ):
        raise UsageError(
            f"{folder} is a recording, which cannot be read together with other paths.",
            "Give it to --from alone.",
        )
    return folder


def _folder_of(path: Path) -> Path | None:
    if path.name in (MANIFEST_FILE, ANSWERS_FILE):
        return path.parent
    return (
        path
        if any(os.path.lexists(path / name) for name in (MANIFEST_FILE, ANSWERS_FILE))
        else None
    )


def check_folder_is_empty(folder: Path) -> None:
    fix = "Give --record a new or empty folder; nothing is ever overwritten."
    try:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.", fix)
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty.", fix)
    except OSError:
        return  # a missing or unreachable folder must not prevent the report


@dataclass(frozen=True, slots=True)
class RecordedRun:
    """Everything that decided a report besides the sources' answers. Its text is masked."""

    question: str
    now: float
    time_flags: Mapping[str, str]
    scope: Scope
    namespaces: tuple[str, ...]
    labels: tuple[str, ...]
    aliases: Mapping[str, str]
    calls: frozenset[Call]
    degraded_by: tuple[str, ...]
    alerts: tuple[Alert, ...] = ()  # the alerts that the run was started with
    service_labels: tuple[str, ...] = ()
    tolerances: Tolerances = field(default_factory=Tolerances)
    # Collected during a replay, so that gaps in a model's follow-up also reach the report.
    shortfalls: list[Gap] = field(default_factory=list)

    @property
    def narrowed(self) -> bool:
        return bool(self.namespaces or self.labels)

    def asks_the_same(self, question: str) -> bool:
        return question.casefold().split() == self.question.casefold().split()

    def scope_in(self, timezone: str) -> Scope:
        return self.scope.model_copy(update={"timezone": timezone})

    def cut(self, asked: Scope) -> Scope:
        """Clip a scope to the recording, because missing data would look like a silent service."""
        window = asked.window.within(self.scope.with_baseline)
        if window.seconds <= 0:
            return asked
        baseline_start = max(asked.baseline_start, self.scope.baseline_start)
        return asked.model_copy(
            update={"start": window.start, "end": window.end, "baseline_start": baseline_start}
        )

    def gaps_in(self, asked: Scope) -> Iterator[Gap]:
        recorded = self.scope.with_baseline
        covers = f"The recording covers only {asked.describe(recorded)}"
        if not is_within(asked.window, recorded):
            yield Gap(text=f"{covers}. Give a time in that range, or none.", partial=True)
        elif asked.baseline_start < recorded.start:
            yield Gap(text=f"{covers}, so the baseline is shorter than usual.")

    def missing_from(self, reported: Sequence[Gap], mask: Callable[[str], str]) -> list[Gap]:
        """Return the gaps that a replay's report needs and does not have yet."""
        masked = (gap.model_copy(update={"text": mask(gap.text)}) for gap in self.shortfalls)
        missing = [gap for gap in masked if not any(gap.text in other.text for other in reported)]
        if not any(gap.partial for gap in reported):
            missing += [Gap(text=mask(text), partial=True) for text in self.degraded_by]
        return missing


def is_within(span: Span, outer: Span) -> bool:
    return outer.start <= span.start and span.end <= outer.end
