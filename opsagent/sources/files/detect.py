"""Finds out what each path given to --from holds, and opens them all as sources."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from enum import Enum, auto
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

from opsagent.domain.evidence import Call, Gap
from opsagent.errors import UsageError
from opsagent.sources.files.data_file import DataFile
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import (
    MAX_HEADER_LINES,
    STDIN,
    AmbiguousError,
    Input,
    Rejects,
    Table,
    check_nesting,
    find_table,
    preamble_length,
    read_error,
)
from opsagent.sources.files.json_documents import AnswerReader, holds_log_records, read_log_records
from opsagent.sources.files.line_layout import learn_line_layout
from opsagent.sources.files.log_lines import LogBatchParser, LogLineParser
from opsagent.sources.files.log_records import (
    LogRecordParser,
    has_time,
    is_log_table,
    read_log_table,
    w3c_table,
)
from opsagent.sources.files.log_spool import Spool
from opsagent.sources.files.logs import LOG_FORMAT_FIX, LogEntryReader, SpooledLogs
from opsagent.sources.files.metric_tables import is_metric_table, read_table
from opsagent.sources.files.metrics import Columns, SampleStore
from opsagent.sources.files.services import (
    UNNAMED,
    Owner,
    default_owners,
    is_call_table,
    namesake_map,
    read_calls,
    service_names,
)
from opsagent.sources.files.slow_log import is_slow_log, slow_log_entries
from opsagent.sources.in_memory import TableMetrics
from opsagent.sources.protocols import Feeds, Sources
from opsagent.sources.recording.location import CASE_FILE, find_recording
from opsagent.util.units import DAY, Span, counted, listed

_KNOWN_FORMATS = (
    "--from reads logs with a date and time on each entry, as text, JSON or CSV. For kubectl logs, "
    "add --timestamps; for logcli, leave out -o raw. It also reads saved Prometheus and Loki "
    "answers, CSV with a time and numbers, such as Grafana's or time,service,metric,value, "
    "CSV with the columns caller,callee, spans, a list of changes, and what kubectl prints."
)
# The time's position is learnt from a sample, so that a date in a message is not mistaken for it.
_MAX_SAMPLE_LINES, _MAX_SCANNED_LINES = 500, 5000
_QUERY_ANSWER = re.compile(
    r'(?i)\s*+\{(?:[^\n]|\n\s){0,500}?(?:"resultType"|"errorType"|"data"\s*:\s*\{\s*"stats"'
    r'|"(?:result|streams)"\s*:\s*\[\s*\{\s*"(?:metric|stream|values)")'
    r'|\s*+\[?\s*+\{\s*+"(?:metric|stream)"\s*:\s*\{'
)
_LOG_RECORD = re.compile(r'(?i)\s*+\{[^{\n]*?"@?(?:t|ts|time|timestamp|date)" ?:')
_TIMED_ARRAY = re.compile(r'(?is)\s*+\[\s*+\{.{0,2000}?"@?(?:t|ts|time|timestamp|date)"\s*:')
_NAMED_AS_TABLE = re.compile(r"(?i)\.[ct]sv(?:\.gz)?$")
_NAMED_AS_LOG = re.compile(r"(?i)\.(?:log|jsonl|ndjson)(?:[.-]|$)")

# Documents, pictures, scripts and settings hold no telemetry.
_NO_TELEMETRY = re.compile(
    r"(?i)^(?:\.|readme|licen[cs]e|notes?\b|changelog|makefile|dockerfile|thumbs\.db|desktop\.ini)"
    r"|\.(?:md|markdown|rst|adoc|pdf|docx?|html?|png|jpe?g|gif|svg|webp|sh|py|sql|toml|ini|conf"
    r"|cfg|lock|pid)$"
)

_HALF_A_YEAR = 182 * DAY

Offer = Callable[[Input], bool]  # offers a file to the plugins; true if one takes it
Progress = Callable[[int, int | None], None]  # bytes read, and the total if it is known


class FileFormat(Enum):
    METRIC_TABLE = auto()
    CALLS = auto()
    ANSWER = auto()
    LOGS = auto()
    LOG_TABLE = auto()
    LOG_RECORDS = auto()  # in one JSON document
    SLOW_LOG = auto()
    TAKEN = auto()  # by a plugin
    EMPTY = auto()
    OTHER = auto()


_LOG_FORMATS = (
    FileFormat.LOGS,
    FileFormat.LOG_TABLE,
    FileFormat.LOG_RECORDS,
    FileFormat.SLOW_LOG,
    FileFormat.ANSWER,
)


class DetectedFile(NamedTuple):
    source: Input
    format: FileFormat
    table: Table | None = None


class Readers(Protocol):
    """The plugins, which may read file formats of their own."""

    def take(self, file: DataFile) -> bool: ...

    def read(self) -> Feeds: ...


def open_files(
    paths: Sequence[Path],
    zone: tzinfo,
    services: Sequence[str] = (),
    progress: Progress = lambda done, total: None,
    now: float | None = None,
    readers: Readers | None = None,
) -> Sources:
    """Read the files as sources. Times with no year get it from `now`, or the file's date."""
    skipped: list[Path] = []
    loader = _FileLoader(zone, now, readers)
    files = _detect_files(paths, skipped, loader.offer)
    _report_progress([file.source for file in files], progress)
    logs = [file.source for file in files if file.format in _LOG_FORMATS]
    owners = dict(zip(logs, default_owners(logs, services), strict=True))
    for file in files:
        if file.format is not FileFormat.TAKEN:
            loader.add(file, owners.get(file.source, Owner(UNNAMED)))
    feeds = readers.read() if readers else {}
    feed_spans = [feed.extent for group in feeds.values() for feed in group if feed.extent]
    loader.notes += [note for taken_file in loader.taken for note in taken_file.notes()]
    loader.notes += _skipped_notes(skipped)
    if not (loader.metric_files or loader.log_files or feed_spans):
        given = listed(["standard input" if str(path) == "-" else str(path) for path in paths])
        reason = " ".join(note.text for note in loader.notes[:3])
        if loader.taken and any(feeds.values()):
            taken = listed([file.name for file in loader.taken])
            reason = f"{taken} alone cannot show whether services were healthy. {reason}"
        raise UsageError(f"No metrics, logs or spans in {given}. {reason}".strip(), _KNOWN_FORMATS)
    log_spans = list(loader.spool.spans())
    measured = {key.owner for key in loader.store.keys}
    names, naming_notes = service_names([owner for owner, _ in log_spans], measured, services)
    columns = Columns(loader.store, names)
    # A cluster's state is of one moment, which is often after the last line of its logs.
    moments = [feed.extent for group in feeds.values() for feed in group if feed.is_snapshot]
    spans = columns.spans + [span for _, span in log_spans]
    spans = [*spans, *(Span(at.end, at.end) for at in moments if at)] if spans else feed_spans
    namesakes = namesake_map(names)
    return Sources(
        metrics=TableMetrics(listed(loader.metric_files), columns.within, columns.services)
        if loader.metric_files
        else None,
        logs=SpooledLogs(listed(loader.log_files), loader.spool, names)
        if loader.log_files
        else None,
        feeds=feeds,
        calls=namesakes.resolve_calls(loader.calls) if namesakes else frozenset(loader.calls),
        service_map=namesakes,
        extent=Span(min(s.start for s in spans), max(s.end for s in spans)) if spans else None,
        notes=(*loader.notes, *naming_notes),
    )


@dataclass
class _FileLoader:
    zone: tzinfo
    now: float | None
    readers: Readers | None
    taken: list[DataFile] = field(default_factory=list)
    spool: Spool = field(default_factory=Spool)
    store: SampleStore = field(default_factory=SampleStore)
    calls: set[Call] = field(default_factory=set)
    notes: list[Gap] = field(default_factory=list)
    metric_files: list[str] = field(default_factory=list)
    log_files: list[str] = field(default_factory=list)

    def offer(self, source: Input) -> bool:
        file = DataFile(source, self._dates(source), self.now)
        if taken := bool(self.readers and self.readers.take(file)):
            self.taken.append(file)
        return taken

    def _dates(self, source: Input) -> Dates:
        # A log may continue after --now, so take the nearest year.
        latest = source.modified if self.now is None else self.now + _HALF_A_YEAR
        return Dates(self.zone, latest, source.lines)

    def add(self, file: DetectedFile, owner: Owner) -> None:
        source, entries, samples = file.source, self.spool.entries, self.store.samples
        self.store.reading = source.name
        dates = self._dates(source)
        self.notes += self._read(file, owner, dates)
        self.spool.flush()
        if self.spool.entries > entries:
            self.log_files.append(source.short_name)
        if self.store.samples > samples or file.format is FileFormat.METRIC_TABLE:
            self.metric_files.append(source.short_name)
        if dates.year_comes_first:
            self.notes.append(Gap(text=f"Read the dates in {source.short_name} as year/month/day."))
        if years := listed([str(year) for year in sorted(dates.assumed_years)]):
            fix = " If that is wrong, give --now." if self.now is None else ""
            self.notes.append(Gap(text=f"{source.short_name} has no years; assumed {years}.{fix}"))

    def _read(self, file: DetectedFile, owner: Owner, dates: Dates) -> list[Gap]:
        source, file_format, table = file
        if table and file_format is FileFormat.CALLS:
            return read_calls(table, self.calls)
        records = LogRecordParser(source.name, owner, dates, self.spool)
        if table and file_format is FileFormat.LOG_TABLE:
            return read_log_table(table, records, self.spool)
        if table:
            return read_table(table, dates, self.store)
        if file_format is FileFormat.EMPTY:
            return [Gap(text=f"{source.short_name} is empty.")]
        if file_format is FileFormat.ANSWER:
            return AnswerReader(source, dates, records, self.spool, self.store).read()
        if file_format is FileFormat.LOG_RECORDS:
            return read_log_records(source, records, self.spool)
        if file_format is FileFormat.SLOW_LOG:
            self.spool.extend(slow_log_entries(source.lines(), records.origin_of({})))
            return []
        rejects, dates.year_may_come_first = Rejects(source), True
        layout = learn_line_layout([line for _, line in _head(source)], owner)
        parser = LogLineParser(layout, dates, records)
        entries = LogEntryReader(parser, LogBatchParser(parser, dates, records), rejects)
        self.spool.extend(records.named_by_text(entries.read(source.line_batches())))
        return rejects.notes(entries.lines_read, LOG_FORMAT_FIX)


def _detect_files(paths: Sequence[Path], skipped: list[Path], offer: Offer) -> list[DetectedFile]:
    """Detect each file once, and add the unknown files in folders to `skipped`."""
    detected: dict[Path, DetectedFile | None] = {}
    as_given: dict[Path, Path] = {}
    for path, in_folder in _expand_folders(paths):
        identity = path if path == STDIN else path.resolve()
        as_given[identity] = path
        if identity not in detected or not (in_folder or detected[identity]):
            detected[identity] = (_detect_in_folder if in_folder else _detect_named)(path, offer)
    skipped += [as_given[identity] for identity, file in detected.items() if not file]
    return [file for file in detected.values() if file]


def _expand_folders(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    for path in paths:
        try:
            inside = sorted(path.iterdir()) if path != STDIN and path.is_dir() else None
        except OSError as error:
            raise read_error(path, error) from error
        if inside is None:
            yield path, False
        else:
            yield from ((file, True) for file in inside if not _is_hidden(file))


def _is_hidden(file: Path) -> bool:
    """Hide dotfiles, and the known answer of an evaluation case with any backup of it."""
    return file.name.lower().startswith((".", CASE_FILE))


def _detect_named(path: Path, offer: Offer) -> DetectedFile:
    file = _detect_format(Input(path), offer, trusted=True)
    if file.format is FileFormat.OTHER:
        number = next((number for number, _ in _head(file.source)), 1)
        problem, line = f"{file.source.name} is in no known format.", file.source.quote_line(number)
        raise UsageError(f"{problem} Line {number} is:{line}" if line else problem, _KNOWN_FORMATS)
    return file


def _detect_in_folder(path: Path, offer: Offer) -> DetectedFile | None:
    """Return None for an unknown file, but raise if its name says that it is telemetry."""
    if not path.is_file():
        return None
    if path.name.lower().removesuffix(".gz") in ("metrics.csv", "logs.jsonl"):
        return _detect_named(path, offer)
    named_as_log = bool(_NAMED_AS_LOG.search(path.name))
    try:
        file = _detect_format(Input(path), offer, trusted=named_as_log)
    except UsageError:
        if named_as_log:
            raise
        return None
    return None if file.format is FileFormat.OTHER else file


def _detect_format(source: Input, offer: Offer, *, trusted: bool) -> DetectedFile:
    if offer(source):  # plugins go first, as their files may look like logs
        return DetectedFile(source, FileFormat.TAKEN)
    start = next(source.blocks(), "")
    start = start[preamble_length(start) :]
    if _QUERY_ANSWER.match(start) and not _LOG_RECORD.match(start):
        return DetectedFile(source, FileFormat.ANSWER)
    if _TIMED_ARRAY.match(start) or (
        re.match(r"\s*+\[?\s*+\{", start) and holds_log_records(source)
    ):
        return DetectedFile(source, FileFormat.LOG_RECORDS)
    if not (head := _head(source)):
        has_text = any(map(str.strip, source.lines()))
        return DetectedFile(source, FileFormat.OTHER if has_text else FileFormat.EMPTY)
    if is_slow_log([line for _, line in head]):
        return DetectedFile(source, FileFormat.SLOW_LOG)
    if table := w3c_table(source, head):
        return DetectedFile(source, FileFormat.LOG_TABLE, table)
    for file_format, is_header in (
        (FileFormat.LOG_TABLE, is_log_table),
        (FileFormat.CALLS, is_call_table),
        (FileFormat.METRIC_TABLE, is_metric_table),
    ):
        if table := find_table(source, head[:MAX_HEADER_LINES], is_header):
            return DetectedFile(source, file_format, table)
    has_header = head[0][1][0] != "{" and find_table(
        source, head[:1], lambda table: has_time(table.header)
    )
    if has_header or _NAMED_AS_TABLE.search(source.stem):
        return DetectedFile(source, FileFormat.OTHER)  # rows with times, but not log lines
    # Notes may quote a log line or two; a log is mostly made of them.
    min_timed = 1 if trusted else max(2, len(head) / 4)
    is_log = _count_timed_lines(source, head) >= min_timed
    return DetectedFile(source, FileFormat.LOGS if is_log else FileFormat.OTHER)


def _head(source: Input) -> list[tuple[int, str]]:
    """Return the first lines that are not blank, with their numbers."""
    numbered = enumerate(islice(source.lines(), _MAX_SCANNED_LINES), 1)
    filled = ((number, line[:100_000]) for number, line in numbered if line.strip(" \t,;"))
    return list(islice(filled, _MAX_SAMPLE_LINES))


def _count_timed_lines(source: Input, head: list[tuple[int, str]]) -> int:
    dates, owner = Dates(UTC, source.modified), Owner("")
    layout, dates.year_may_come_first = learn_line_layout([line for _, line in head], owner), True
    parser = LogLineParser(layout, dates, LogRecordParser(source.name, owner, dates, Spool()))
    timed = 0
    for number, line in head:
        if line[0] == "{":
            check_nesting(line, source.name, number)
        try:
            timed += bool(parser.read(line.lstrip() if line.lstrip()[:2] == '{"' else line or " "))
        except ValueError as error:
            # A record with a bad time is still a record, and reading it will say what is wrong.
            timed += isinstance(error, AmbiguousError) or '"time"' in line
    return timed


def _skipped_notes(skipped: Sequence[Path]) -> Iterator[Gap]:
    folders = [path for path in skipped if os.path.isdir(path)]  # noqa: PTH112 - never raises
    if recordings := [str(path) for path in folders if find_recording([path])]:
        summary = f"{counted(len(recordings), 'recording')}: {listed(recordings)}"
        yield Gap(text=f"Skipped {summary}. Give a recording to --from alone.")
    if others := [path for path in folders if str(path) not in recordings]:
        summary = f"{counted(len(others), 'subfolder')}: {listed([path.name for path in others])}"
        inside = (Path(name) for path in others for *_, names in os.walk(path) for name in names)
        text = f"Skipped {summary}. Subfolders are not read, so pass each one with --from."
        yield Gap(text=text, blind=any(map(_may_hold_telemetry, inside)))
    files = [path for path in skipped if path not in folders]
    for blind in (True, False):
        if names := [path.name for path in files if _may_hold_telemetry(path) is blind]:
            text = f"Skipped {counted(len(names), 'file')} in no known format: {listed(names)}."
            yield Gap(text=text, blind=blind)


def _may_hold_telemetry(file: Path) -> bool:
    return not _NO_TELEMETRY.search(file.name)


def _report_progress(sources: list[Input], progress: Progress) -> None:
    """Call `progress` with the bytes read from all inputs, counted before unpacking."""
    sizes = [source.size for source in sources]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    reached, done = dict.fromkeys(sources, 0), 0

    def advance(source: Input, position: int) -> None:
        nonlocal done
        done += max(0, position - reached[source])
        reached[source] = max(position, reached[source])
        progress(done, total)

    for source in sources:
        source.on_read = partial(advance, source)
