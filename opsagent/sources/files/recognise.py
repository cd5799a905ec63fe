"""Finds out what each path given to --from holds."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from opsagent.errors import UsageError
from opsagent.sources.files.calls import holds_calls
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.inputs import STDIN, Input, unreadable
from opsagent.sources.files.limits import check_nesting
from opsagent.sources.files.logcli import preamble_length
from opsagent.sources.files.logs.layouts import Layouts
from opsagent.sources.files.logs.records import TIME_KEYS, Records
from opsagent.sources.files.logs.spool import Spool
from opsagent.sources.files.metrics.long import is_long
from opsagent.sources.files.metrics.wide import is_wide
from opsagent.sources.files.owners import Owner
from opsagent.sources.files.rejects import AmbiguousError
from opsagent.sources.files.rows import Table, find_table
from opsagent.sources.recording.location import CASE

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
