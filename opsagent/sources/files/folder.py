"""Finds out what each file given to --from holds, and opens them as sources."""

import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import tzinfo
from enum import Enum, auto
from itertools import islice
from pathlib import Path

from opsagent.domain.errors import UsageError
from opsagent.domain.evidence import Call, Gap
from opsagent.domain.time import Span
from opsagent.domain.units import counted, listed
from opsagent.sources.files.jsonl import LogFiles
from opsagent.sources.files.reading import text_lines
from opsagent.sources.files.tables import (
    CALL_COLUMNS,
    METRIC_COLUMNS,
    MetricFiles,
    header_of,
    read_calls,
)
from opsagent.sources.protocols import Sources
from opsagent.sources.scan import ScannedLogs
from opsagent.sources.table import TableMetrics

_FORMATS = (
    "--from reads CSV with the columns time,service,metric,value or caller,callee, "
    'and JSON lines with "time", "service" and "line"; gzipped or not.'
)
_LINES_TO_RECOGNISE = 10


class _Format(Enum):
    METRICS = auto()
    LOGS = auto()
    CALLS = auto()
    OTHER = auto()


def open_files(
    paths: Sequence[Path],
    zone: tzinfo,
    services: Sequence[str] = (),
    progress: Callable[[int, int | None], None] = lambda done, total: None,
) -> Sources:
    found: defaultdict[_Format, list[Path]] = defaultdict(list)
    seen = set()
    for path, file_format in _recognised(paths):
        if path.resolve() not in seen:
            seen.add(path.resolve())
            found[file_format].append(path)
    metrics, logs = MetricFiles(found[_Format.METRICS], zone), LogFiles(found[_Format.LOGS], zone)
    notes = metrics.notes + logs.notes
    calls: set[Call] = set()
    for path in found[_Format.CALLS]:
        edges, rejected = read_calls(path)
        calls |= edges
        notes += rejected
    if others := found[_Format.OTHER]:
        skipped = f"{counted(len(others), 'file')} in no known format: {_names(others)}"
        notes.append(Gap(text=f"Skipped {skipped}."))
    if not (found[_Format.METRICS] or found[_Format.LOGS]):
        raise UsageError(f"No metrics or logs in {listed([str(p) for p in paths])}.", _FORMATS)
    spans = [span for files in (metrics, logs) for _, span in files.spans()]
    return Sources(
        metrics=TableMetrics(_names(named), metrics.columns, _services(metrics.spans))
        if (named := found[_Format.METRICS])
        else None,
        logs=ScannedLogs(_names(named), logs.lines, _services(logs.spans))
        if (named := found[_Format.LOGS])
        else None,
        calls=frozenset(calls),
        extent=Span(min(s.start for s in spans), max(s.end for s in spans)) if spans else None,
        notes=tuple(notes),
    )


def _recognised(paths: Sequence[Path]) -> Iterator[tuple[Path, _Format]]:
    for path in paths:
        try:
            mode = path.stat().st_mode
            inside = sorted(path.iterdir()) if stat.S_ISDIR(mode) else None
        except OSError as error:
            raise UsageError(
                f"Cannot read {path}: {error.strerror}.", "Check the path given to --from."
            ) from error
        if inside is not None:
            yield from ((file, _format_in_folder(file)) for file in inside if file.name[0] != ".")
        elif not stat.S_ISREG(mode):
            raise UsageError(f"{path} is a pipe or a device.", "Save its content to a file first.")
        elif (file_format := _format_of(path)) is _Format.OTHER:
            raise UsageError(f"{path} is in no known format.", _FORMATS)
        else:
            yield path, file_format


def _format_in_folder(path: Path) -> _Format:
    """A stranger's file is skipped. One that is named as ours must be readable, or data is lost."""
    if not path.is_file():
        return _Format.OTHER
    named_as_ours = path.name.lower().removesuffix(".gz") in ("metrics.csv", "logs.jsonl")
    try:
        file_format = _format_of(path)
    except UsageError:
        if named_as_ours:
            raise
        return _Format.OTHER
    if file_format is _Format.OTHER and named_as_ours and any(map(str.strip, text_lines(path))):
        raise UsageError(f"{path} is in no known format.", _FORMATS)
    return file_format


def _format_of(path: Path) -> _Format:
    for line in islice(filter(str.strip, text_lines(path)), _LINES_TO_RECOGNISE):
        if line.lstrip()[0] == "{" and all(f'"{k}"' in line for k in ("time", "service", "line")):
            return _Format.LOGS
        if header_of(line, METRIC_COLUMNS):
            return _Format.METRICS
        if header_of(line, CALL_COLUMNS):
            return _Format.CALLS
    return _Format.OTHER


def _names(paths: list[Path]) -> str:
    return listed([path.name for path in paths])


def _services(spans: Callable[[], Iterable[tuple[str, Span]]]) -> Callable[[Span], set[str]]:
    return lambda asked: {service for service, span in spans() if span.overlaps(asked)}
