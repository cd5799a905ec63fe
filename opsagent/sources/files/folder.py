"""Reads each file given to --from once, and opens them all as sources."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import Protocol

from opsagent.domain.evidence import Call, Gap
from opsagent.errors import UsageError
from opsagent.sources.feeds import Feeds
from opsagent.sources.files.answers import AnswerReader
from opsagent.sources.files.calls import read_calls
from opsagent.sources.files.data_file import DataFile
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.inputs import Input
from opsagent.sources.files.logs.batches import Batches
from opsagent.sources.files.logs.entries import FIX, Entries
from opsagent.sources.files.logs.layouts import Layouts
from opsagent.sources.files.logs.records import Records
from opsagent.sources.files.logs.source import SpooledLogs
from opsagent.sources.files.logs.spool import Spool
from opsagent.sources.files.metrics.columns import Columns
from opsagent.sources.files.metrics.long import read_long
from opsagent.sources.files.metrics.store import SampleStore
from opsagent.sources.files.metrics.wide import read_wide
from opsagent.sources.files.namesakes import namesakes_in
from opsagent.sources.files.owners import UNNAMED, Owner, default_owners, service_names
from opsagent.sources.files.recognise import FORMATS, DetectedFile, FileFormat, recognise
from opsagent.sources.files.rejects import Rejects
from opsagent.sources.files.skipped import skipped_notes
from opsagent.sources.protocols import Sources
from opsagent.sources.table import TableMetrics
from opsagent.util.units import DAY, Span, listed

Progress = Callable[[int, int | None], None]
_HALF_A_YEAR = 182 * DAY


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
