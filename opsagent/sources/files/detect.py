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
from opsagent.sources.files.input import (
    STDIN,
    AmbiguousError,
    Input,
    Rejects,
    Table,
    check_nesting,
    find_table,
    preamble_length,
    unreadable,
)
from opsagent.sources.files.log_formats import TIME_KEYS, Batches, Layouts, Records
from opsagent.sources.files.log_spool import Spool
from opsagent.sources.files.logs import FIX, Entries, SpooledLogs
from opsagent.sources.files.metric_formats import (
    AnswerReader,
    is_long,
    is_wide,
    read_long,
    read_wide,
)
from opsagent.sources.files.metrics import Columns, SampleStore
from opsagent.sources.files.services import (
    UNNAMED,
    Owner,
    default_owners,
    holds_calls,
    namesakes_in,
    read_calls,
    service_names,
)
from opsagent.sources.files.values import Dates
from opsagent.sources.in_memory import TableMetrics
from opsagent.sources.protocols import Feeds, Sources
from opsagent.sources.recording.location import CASE, recording_among
from opsagent.util.units import DAY, Span, counted, listed

FORMATS = (
    "--from reads logs with a date and time on each entry (for kubectl logs, add --timestamps; "
    "for logcli, leave out -o raw), saved Prometheus and Loki answers, Grafana's CSV, and CSV "
    "with the columns time,service,metric,value or caller,callee; also spans (CSV, Jaeger or OTLP "
    "JSON) and a list of changes; gzipped or not."
)
_LINES_FOR_A_HEADER, _LINES_FOR_A_TIME, _MAX_LINES_LOOKED_AT = 10, 500, 5000
_ANSWER = re.compile(
    r'(?i)\s*+\{(?:[^\n]|\n\s){0,500}?(?:"resultType"|"errorType"|"data"\s*:\s*\{\s*"stats"'
    r'|"(?:result|streams)"\s*:\s*\[\s*\{\s*"(?:metric|stream|values)")'
    r'|\s*+\[?\s*+\{\s*+"(?:metric|stream)"\s*:\s*\{'
)
_RECORD = re.compile(rf'(?i)\s*+\{{[^{{\n]*?"(?:{"|".join(TIME_KEYS)})" ?:')
_ARRAY_OF_RECORDS = re.compile(rf'(?is)\s*+\[\s*+\{{.{{0,2000}}?"(?:{"|".join(TIME_KEYS)})"\s*:')
_NAMED_AS_TABLE = re.compile(r"(?i)\.[ct]sv(?:\.gz)?$")
_NAMED_AS_LOG = re.compile(r"(?i)\.(?:log|jsonl|ndjson)(?:[.-]|$)")

# Documents, pictures, scripts and settings cannot show how a service fared.
_NO_TELEMETRY = re.compile(
    r"(?i)^(?:\.|readme|licen[cs]e|notes?\b|changelog|makefile|dockerfile|thumbs\.db|desktop\.ini)"
    r"|\.(?:md|markdown|rst|adoc|pdf|docx?|html?|png|jpe?g|gif|svg|webp|sh|py|sql|toml|ini|conf"
    r"|cfg|lock|pid)$"
)

_HALF_A_YEAR = 182 * DAY


Offer = Callable[[Input], bool]  # whether a plugin takes the file


class FileFormat(Enum):
    LONG = auto()
    WIDE = auto()
    CALLS = auto()
    ANSWER = auto()
    LOGS = auto()
    TAKEN = auto()  # by a plugin
    EMPTY = auto()
    OTHER = auto()


class DetectedFile(NamedTuple):
    source: Input
    format: FileFormat
    table: Table | None = None


def recognise(paths: Sequence[Path], skipped: list[Path], offer: Offer) -> list[DetectedFile]:
    """Each file once, however often it is named. Strangers in a folder are added to `skipped`."""
    found: dict[Path, DetectedFile | None] = {}
    as_given: dict[Path, Path] = {}
    for path, in_folder in _files(paths):
        identity = path if path == STDIN else path.resolve()
        as_given[identity] = path
        if identity not in found or not (in_folder or found[identity]):
            found[identity] = (_in_folder if in_folder else _named)(path, offer)
    skipped += [as_given[identity] for identity, one in found.items() if not one]
    return [one for one in found.values() if one]


def _files(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    for path in paths:
        try:
            inside = sorted(path.iterdir()) if path != STDIN and path.is_dir() else None
        except OSError as error:
            raise unreadable(path, error) from error
        if inside is None:
            yield path, False
        else:
            yield from ((file, True) for file in inside if not _is_hidden(file))


def _is_hidden(file: Path) -> bool:
    """An editor's backup of a case's answer gives it away just as well."""
    return file.name.lower().startswith((".", CASE))


def _named(path: Path, offer: Offer) -> DetectedFile:
    found = _recognised(Input(path), offer, trusted=True)
    if found.format is FileFormat.OTHER:
        raise UsageError(f"{found.source.name} is in no known format.", FORMATS)
    return found


def _in_folder(path: Path, offer: Offer) -> DetectedFile | None:
    """A stranger's file is skipped. One that is named as ours must be readable, or data is lost."""
    if not path.is_file():
        return None
    if path.name.lower().removesuffix(".gz") in ("metrics.csv", "logs.jsonl"):
        return _named(path, offer)
    named_as_log = bool(_NAMED_AS_LOG.search(path.name))
    try:
        found = _recognised(Input(path), offer, trusted=named_as_log)
    except UsageError:
        if named_as_log:
            raise
        return None
    return None if found.format is FileFormat.OTHER else found


def _recognised(source: Input, offer: Offer, *, trusted: bool) -> DetectedFile:
    if offer(source):  # first, as its lines may well pass for a log's
        return DetectedFile(source, FileFormat.TAKEN)
    start = next(source.blocks(), "")
    start = start[preamble_length(start) :]
    if (_ANSWER.match(start) and not _RECORD.match(start)) or _ARRAY_OF_RECORDS.match(start):
        return DetectedFile(source, FileFormat.ANSWER)
    numbered = enumerate(islice(source.lines(), _MAX_LINES_LOOKED_AT), 1)
    filled = ((number, line[:100_000]) for number, line in numbered if line.strip(" \t,;"))
    if not (head := list(islice(filled, _LINES_FOR_A_TIME))):
        return DetectedFile(
            source, FileFormat.OTHER if any(map(str.strip, source.lines())) else FileFormat.EMPTY
        )
    for file_format, fits in (
        (FileFormat.LONG, is_long),
        (FileFormat.CALLS, holds_calls),
        (FileFormat.WIDE, is_wide),
    ):
        if table := find_table(source, head[:_LINES_FOR_A_HEADER], fits):
            return DetectedFile(source, file_format, table)
    has_header = head[0][1][0] != "{" and find_table(
        source, head[:1], lambda table: bool({*TIME_KEYS} & {*table.names})
    )
    if has_header or _NAMED_AS_TABLE.search(source.stem):
        return DetectedFile(
            source, FileFormat.OTHER
        )  # its rows begin with times, but are no log lines
    # Notes may quote a log line or two; a log is mostly made of them.
    least = 1 if trusted else max(2, len(head) / 4)
    return DetectedFile(
        source, FileFormat.LOGS if _timed_lines(source, head) >= least else FileFormat.OTHER
    )


def _timed_lines(source: Input, head: list[tuple[int, str]]) -> int:
    dates, owner = Dates(UTC, source.modified), Owner("")
    layouts = Layouts(owner, dates, Records(source.name, owner, dates, Spool()))
    timed = 0
    for number, line in head:
        if line[0] == "{":
            check_nesting(line, source.name, number)
        try:
            timed += bool(layouts.read(line.lstrip() if line.lstrip()[:2] == '{"' else line or " "))
        except ValueError as error:
            # A record with a bad time is still a record, and reading it will say what is wrong.
            timed += isinstance(error, AmbiguousError) or '"time"' in line
    return timed


def skipped_notes(skipped: Sequence[Path]) -> Iterator[Gap]:
    folders = [path for path in skipped if os.path.isdir(path)]  # noqa: PTH112 - never raises
    if recordings := [str(path) for path in folders if recording_among([path])]:
        what = f"{counted(len(recordings), 'recording')}: {listed(recordings)}"
        yield Gap(text=f"Skipped {what}. Give a recording to --from alone.")
    if others := [path for path in folders if str(path) not in recordings]:
        what = f"{counted(len(others), 'subfolder')}: {listed([path.name for path in others])}"
        inside = (Path(name) for one in others for *_, names in os.walk(one) for name in names)
        text = f"Skipped {what}. Subfolders are not read, so pass each one with --from."
        yield Gap(text=text, blind=any(map(_may_hold_telemetry, inside)))
    files = [path for path in skipped if path not in folders]
    for blind in (True, False):
        if names := [path.name for path in files if _may_hold_telemetry(path) is blind]:
            text = f"Skipped {counted(len(names), 'file')} in no known format: {listed(names)}."
            yield Gap(text=text, blind=blind)


def _may_hold_telemetry(file: Path) -> bool:
    return not _NO_TELEMETRY.search(file.name)


Progress = Callable[[int, int | None], None]


class Readers(Protocol):
    """The plugins, which may read files of their own."""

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
    """A stated `now` dates times that have no year, in place of the files' own dates."""
    skipped: list[Path] = []
    read = _FileLoader(zone, now, readers)
    files = recognise(paths, skipped, read.offer)
    _follow([found.source for found in files], progress)
    logs = [found.source for found in files if found.format in (FileFormat.LOGS, FileFormat.ANSWER)]
    owners = dict(zip(logs, default_owners(logs, services), strict=True))
    for found in (one for one in files if one.format is not FileFormat.TAKEN):
        read.add(found, owners.get(found.source, Owner(UNNAMED)))
    feeds = readers.read() if readers else {}
    fed = [feed.extent for own in feeds.values() for feed in own if feed.extent]
    read.notes += [note for file in read.taken for note in file.notes()]
    read.notes += skipped_notes(skipped)
    if not (read.metric_files or read.log_files or fed):
        given = listed(["standard input" if str(path) == "-" else str(path) for path in paths])
        why = " ".join(note.text for note in read.notes[:3])
        if read.taken and any(feeds.values()):
            taken = listed([file.name for file in read.taken])
            why = f"{taken} cannot show by itself how services fared. {why}"
        raise UsageError(f"No metrics, logs or spans in {given}. {why}".strip(), FORMATS)
    logging = list(read.spool.spans())
    measured = {key.owner for key in read.store.keys}
    names, naming_notes = service_names([owner for owner, _ in logging], measured, services)
    columns = Columns(read.store, names)
    spans = columns.spans + [span for _, span in logging] or fed
    namesakes = namesakes_in(names)
    return Sources(
        metrics=TableMetrics(listed(read.metric_files), columns.within, columns.services)
        if read.metric_files
        else None,
        logs=SpooledLogs(listed(read.log_files), read.spool, names) if read.log_files else None,
        feeds=feeds,
        calls=namesakes.among_them(read.calls) if namesakes else frozenset(read.calls),
        atlas=namesakes,
        extent=Span(min(s.start for s in spans), max(s.end for s in spans)) if spans else None,
        notes=(*read.notes, *naming_notes),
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
        file = DataFile(source, self._dates(source))
        if taken := bool(self.readers and self.readers.take(file)):
            self.taken.append(file)
        return taken

    def _dates(self, source: Input) -> Dates:
        # A log may well go on after the stated present, so the nearest year is taken.
        latest = source.modified if self.now is None else self.now + _HALF_A_YEAR
        return Dates(self.zone, latest, source.lines)

    def add(self, found: DetectedFile, owner: Owner) -> None:
        source, entries, samples = found.source, self.spool.entries, self.store.samples
        self.store.reading = source.name
        dates = self._dates(source)
        self.notes += self._read(found, owner, dates)
        self.spool.flush()
        if self.spool.entries > entries:
            self.log_files.append(source.short_name)
        if self.store.samples > samples or found.format in (FileFormat.LONG, FileFormat.WIDE):
            self.metric_files.append(source.short_name)
        if years := listed([str(year) for year in sorted(dates.assumed_years)]):
            fix = " If that is wrong, give --now." if self.now is None else ""
            self.notes.append(Gap(text=f"{source.short_name} has no years; assumed {years}.{fix}"))

    def _read(self, found: DetectedFile, owner: Owner, dates: Dates) -> list[Gap]:
        source, file_format, table = found
        if table and file_format is FileFormat.CALLS:
            return read_calls(table, self.calls)
        if table:
            read_table = read_long if file_format is FileFormat.LONG else read_wide
            return read_table(table, dates, self.store)
        if file_format is FileFormat.EMPTY:
            return [Gap(text=f"{source.short_name} is empty.")]
        records = Records(source.name, owner, dates, self.spool)
        if file_format is FileFormat.ANSWER:
            return AnswerReader(source, dates, records, self.spool, self.store).read()
        rejects = Rejects(source)
        layouts = Layouts(owner, dates, records)
        entries = Entries(layouts, Batches(layouts, dates, records), rejects)
        self.spool.extend(entries.read(source.line_batches()))
        return rejects.notes(entries.lines_read, FIX)


def _follow(sources: list[Input], progress: Progress) -> None:
    """Reports the bytes read of all inputs together, as they are on disk."""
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
