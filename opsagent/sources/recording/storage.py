"""Writes a recording's files, reads them back, and looks up a recorded answer."""

import gzip
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.errors import (
    OpsagentError,
    OutOfTimeError,
    OutputError,
    SourceError,
    ToolRefusedError,
    UsageError,
)
from opsagent.sources.recording.format import (
    FORMAT,
    VERSION,
    Manifest,
    StoredAnswer,
    StoredFailure,
    StoredRequest,
    ends,
    from_version_1,
    span_of,
)
from opsagent.sources.recording.location import ANSWERS_FILE, MANIFEST_FILE
from opsagent.util.text import one_line
from opsagent.util.units import Span

_ERROR_TYPES = {"source": SourceError, "refused": ToolRefusedError, "other": OpsagentError}

_MAX_UNPACKED_BYTES = 10**9


class Archive:
    """One source's recorded answers. It replays them, and reports what is missing."""

    def __init__(
        self, name: str, source_id: str, answers: Iterable[StoredAnswer], shortfalls: list[Gap]
    ) -> None:
        self.name, self._source_id, self._shortfalls = name, source_id, shortfalls
        self._answers = [answer for answer in answers if answer.ask.source == source_id]
        self._by_request: defaultdict[str, list[StoredAnswer]] = defaultdict(list)
        for answer in self._answers:
            self._by_request[answer.ask.model_dump_json()].append(answer)

    def find(self, request: StoredRequest) -> StoredAnswer | None:
        """Return the recorded answer. A repeated request gets each in turn, then the last."""
        if not (outcomes := self._by_request.get(request.model_dump_json())):
            return None
        return outcomes.pop(0) if len(outcomes) > 1 else outcomes[0]

    def replay(self, request: StoredRequest, context: Context) -> StoredAnswer | None:
        """Return the answer to exactly this request, repeating its gaps and any failure."""
        context.deadline.check()
        context.last_source = self.name
        if answer := self.find(request):
            self.replay_gaps([answer], context)
            if answer.failure:
                raise _replayed_error(answer.failure, context)
        return answer

    def successful(self, what: str, span: Span | None = None) -> list[StoredAnswer]:
        """Return the answers of this kind that did not fail, and that overlap `span` if given."""
        return [
            answer
            for answer in self._answers
            if answer.ask.what == what
            and not answer.failure
            and (span is None or span.within(span_of(answer)).seconds > 0)
        ]

    def services(self, span: Span, context: Context) -> set[str]:
        request = StoredRequest(source=self._source_id, what="services", span=ends(span))
        if answer := self.replay(request, context):
            return set(answer.names)
        if not (answers := self.successful(request.what, span)):
            text = f"The recording of {self.name} lists no services for that time."
            raise SourceError(text, self._original_failure())
        self.replay_gaps(answers, context)
        return {name for answer in answers for name in answer.names}

    def replay_gaps(self, answers: Iterable[StoredAnswer], context: Context) -> None:
        for gap in dict.fromkeys(gap for answer in answers for gap in answer.gaps):
            context.note_gap(**gap.model_dump())

    def note_shortfall(self, shortfall: str, context: Context, *, partial: bool) -> None:
        text = f"The recording of {self.name} {shortfall}."
        context.note_gap(text, partial=partial)
        self._shortfalls.append(Gap(text=text, partial=partial and not context.optional))

    def missing_error(self, what: str) -> SourceError:
        text = f"The recording of {self.name} has no {what}."
        self._shortfalls.append(Gap(text=text))
        return SourceError(text, self._original_failure())

    def _original_failure(self) -> str:
        failures = (answer.failure for answer in self._answers if answer.failure)
        return next((f"When it was made: {f.text}" for f in failures if f.kind == "source"), "")


def write_recording(folder: Path, manifest: Manifest, answers: Sequence[StoredAnswer]) -> None:
    """Write both files. The manifest appears last and atomically, so it marks completion."""
    rows = "".join(answer.model_dump_json(exclude_defaults=True) + "\n" for answer in answers)
    staged = folder / f".{MANIFEST_FILE}.partial"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as undo:
            # Of two runs that were given one folder, the second stops here.
            _create(folder / ANSWERS_FILE, gzip.compress(rows.encode(), 3, mtime=0), undo)
            _create(staged, f"{manifest.model_dump_json(indent=2)}\n".encode(), undo)
            staged.rename(folder / MANIFEST_FILE)
            undo.pop_all()
    except OSError as error:
        raise OutputError(
            f"Cannot write the recording to {folder}: {error.strerror}.",
            "Nothing was recorded; check the folder given to --record.",
        ) from error


def read_recording(folder: Path) -> tuple[Manifest, list[StoredAnswer]]:
    with _reporting_damage(folder / MANIFEST_FILE):
        manifest = _read_manifest(folder / MANIFEST_FILE)
    with _reporting_damage(folder / ANSWERS_FILE):
        lines = _read_gzip(folder / ANSWERS_FILE).splitlines()
        rows = {number: line for number, line in enumerate(lines, 1) if line.strip()}
        if len(rows) != manifest.answers:
            raise ValueError(f"it holds {len(rows)} answers, not {manifest.answers}")
    answers = []
    for number, row in rows.items():
        with _reporting_damage(f"line {number} of {folder / ANSWERS_FILE}"):
            answers.append(StoredAnswer.model_validate_json(row))
    return manifest, from_version_1(answers) if manifest.version == 1 else answers


def _replayed_error(failure: StoredFailure, context: Context) -> OpsagentError:
    if failure.kind != "timeout":
        return _ERROR_TYPES[failure.kind](failure.text)
    # Restore the awaited source and the time limit, because the report names both.
    context.last_source, context.deadline.seconds = failure.text, failure.seconds
    return OutOfTimeError(f"{failure.text} did not answer in time.")


def _create(path: Path, content: bytes, undo: ExitStack) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        undo.callback(path.unlink, missing_ok=True)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _read_gzip(path: Path) -> bytes:
    with gzip.open(path) as file:
        # Measured first, so that a file past the limit is never held in memory.
        if file.seek(_MAX_UNPACKED_BYTES + 1) > _MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to over {_MAX_UNPACKED_BYTES // 10**6:,} MB")
        file.rewind()
        return file.read()


def _read_manifest(path: Path) -> Manifest:
    document = json.loads(path.read_bytes())
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'its "format" is not "{FORMAT}"')
    if type(version := document.get("version")) is not int or version < 1:
        raise ValueError('its "version" is not a whole number from 1 up')
    if version > VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this opsagent reads up to {VERSION}.",
            "Upgrade opsagent to open it.",
        )
    manifest = Manifest.model_validate(document)
    try:
        ZoneInfo(manifest.timezone)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"the time zone {manifest.timezone!r} is unknown") from None
    return manifest


@contextmanager
def _reporting_damage(where: Path | str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, RecursionError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(
            f"The recording is damaged at {where}: {describe_fault(error)}.",
            "Copy it again from the original, or record it again.",
        ) from error
    except OSError as error:
        raise UsageError(
            f"Cannot read {where}: {error.strerror}.",
            f"A recording needs both {MANIFEST_FILE} and {ANSWERS_FILE}, readable by you.",
        ) from error


def describe_fault(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return one_line(str(error), 200)
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    return one_line(f"{field}: {first['msg']}".removeprefix(": "), 200)
