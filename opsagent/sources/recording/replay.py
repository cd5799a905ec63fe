"""Opens a recording as sources."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from opsagent.domain.evidence import Gap
from opsagent.domain.scope import Place
from opsagent.sources.feeds import Record
from opsagent.sources.known_places import KnownPlaces
from opsagent.sources.masked_labels import masked_alert
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.alerts import RecordedAlerts
from opsagent.sources.recording.archive import Archive
from opsagent.sources.recording.feeds import RecordedFeed, side_of
from opsagent.sources.recording.folder import read_recording
from opsagent.sources.recording.logs import RecordedLogs
from opsagent.sources.recording.metrics import RecordedMetrics
from opsagent.sources.recording.run import RecordedRun
from opsagent.sources.recording.translation import run_of
from opsagent.util.text import one_line
from opsagent.util.units import Span, listed


def open_recording(
    folder: Path, mask: Callable[[str], str], records: Mapping[str, type[Record]]
) -> tuple[Sources, RecordedRun]:
    """`records` are what the feeds of each agent at hand give."""
    manifest, answers = read_recording(folder)
    run = _masked_again(run_of(manifest), mask)
    metrics = alerts = logs = atlas = None
    if manifest.metrics is not None:
        archive = Archive(manifest.metrics, "metrics", answers, run.shortfalls)
        metrics = RecordedMetrics(archive, has_parts=manifest.promql)
        alerts = RecordedAlerts(archive)
    if manifest.logs is not None:
        logs = RecordedLogs(Archive(manifest.logs, "logs", answers, run.shortfalls))
    if manifest.places is not None:
        atlas = KnownPlaces({key: Place(p.name, p.labels) for key, p in manifest.places.items()})
    notes = [Gap(**dict(note)) for note in manifest.notes]
    feeds: dict[str, list[RecordedFeed]] = {}
    for agent, names in manifest.feeds.items():
        if agent not in records:
            text = f"The recording holds {listed(list(names))} for {agent}, which is not in use."
            notes.append(Gap(text=text))
            continue
        for position, name in enumerate(names):
            side = side_of(agent, position)
            archive = Archive(name, side, answers, run.shortfalls)
            feeds.setdefault(agent, []).append(RecordedFeed(archive, side, records[agent]))
    sources = Sources(
        metrics=metrics,
        logs=logs,
        promql=metrics if manifest.promql else None,
        alerts=alerts,
        calls=run.calls,
        atlas=atlas,
        extent=Span(*manifest.extent) if manifest.extent else None,
        notes=tuple(notes),
        feeds=feeds,
        simulated=manifest.simulated,
    )
    return sources, run


def _masked_again(run: RecordedRun, mask: Callable[[str], str]) -> RecordedRun:
    """The file is input like any other, and these parts of it pass through no source."""
    services = tuple(one_line(mask(name)) for name in run.scope.services)
    return replace(
        run,
        question=mask(run.question),
        alerts=tuple(masked_alert(one, mask) for one in run.alerts),
        scope=run.scope.model_copy(update={"services": services}),
    )
