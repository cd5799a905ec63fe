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
from opsagent.sources.recording.location import ANSWERS, MANIFEST
from opsagent.util.text import one_line
from opsagent.util.units import Span

_ERRORS = {"source": SourceError, "refused": ToolRefusedError, "other": OpsagentError}

_MAX_BYTES = 10**9


class Archive:
    def __init__(
        self,
        name: str,
        side: str,
        answers: Iterable[StoredAnswer],
        shortfalls: list[Gap],
    ) -> None:
        self.name, self._side, self._shortfalls = name, side, shortfalls
        self._answers = [answer for answer in answers if answer.ask.source == side]
        self._by_ask: defaultdict[str, list[StoredAnswer]] = defaultdict(list)
        for answer in self._answers:
            self._by_ask[answer.ask.model_dump_json()].append(answer)

    def find(self, ask: StoredRequest) -> StoredAnswer | None:
        """A request that was made twice gets its outcomes in turn, and then the last again."""
        if not (outcomes := self._by_ask.get(ask.model_dump_json())):
            return None
        return outcomes.pop(0) if len(outcomes) > 1 else outcomes[0]

    def exact(self, ask: StoredRequest, context: Context) -> StoredAnswer | None:
        """Fails as the source did."""
        context.deadline.check()
        context.last_source = self.name
        if answer := self.find(ask):
            self.repeat_gaps([answer], context)
            if answer.failure:
                raise _raised_again(answer.failure, context)
        return answer

    def answered(self, what: str, span: Span | None = None) -> list[StoredAnswer]:
        """Those that did not fail; with a span, those that share some of it."""
        return [
            answer
            for answer in self._answers
            if answer.ask.what == what
            and not answer.failure
            and (span is None or span.within(span_of(answer)).seconds > 0)
        ]

    def services(self, span: Span, context: Context) -> set[str]:
        ask = StoredRequest(source=self._side, what="services", span=ends(span))
        if answer := self.exact(ask, context):
            return set(answer.names)
        if not (answers := self.answered(ask.what, span)):
            text = f"The recording of {self.name} lists no services for that time."
            raise SourceError(text, self._what_failed())
        self.repeat_gaps(answers, context)
        return {name for answer in answers for name in answer.names}

    def repeat_gaps(self, answers: Iterable[StoredAnswer], context: Context) -> None:
        for gap in dict.fromkeys(gap for answer in answers for gap in answer.gaps):
            context.note_gap(gap.text, partial=gap.partial, blind=gap.blind)

    def fall_short(self, how: str, context: Context, *, partial: bool) -> None:
        text = f"The recording of {self.name} {how}."
        context.note_gap(text, partial=partial)
        self._shortfalls.append(Gap(text=text, partial=partial and not context.optional))

    def lacking(self, what: str) -> SourceError:
        text = f"The recording of {self.name} has no {what}."
        self._shortfalls.append(Gap(text=text))
        return SourceError(text, self._what_failed())

    def _what_failed(self) -> str:
        failures = (answer.failure for answer in self._answers if answer.failure)
        return next((f"When it was made: {f.text}" for f in failures if f.kind == "source"), "")


def _raised_again(failure: StoredFailure, context: Context) -> OpsagentError:
    if failure.kind != "timeout":
        return _ERRORS[failure.kind](failure.text)
    # The report names whom it waited for and how long: both as they were then.
    context.last_source, context.deadline.seconds = failure.text, failure.seconds
    return OutOfTimeError(f"{failure.text} did not answer in time.")


def write_recording(folder: Path, manifest: Manifest, answers: Sequence[StoredAnswer]) -> None:
    """The manifest appears last and at once, so a folder that has one is whole."""
    rows = "".join(answer.model_dump_json(exclude_defaults=True) + "\n" for answer in answers)
    staged = folder / f".{MANIFEST}.partial"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as undo:
            # Of two runs that were given one folder, the second stops here.
            _create(folder / ANSWERS, gzip.compress(rows.encode(), 3, mtime=0), undo)
            _create(staged, f"{manifest.model_dump_json(indent=2)}\n".encode(), undo)
            staged.rename(folder / MANIFEST)
            undo.pop_all()
    except OSError as error:
        raise OutputError(
            f"Cannot write the recording to {folder}: {error.strerror}.",
            "Nothing was recorded; check the folder given to --record.",
        ) from error


def _create(path: Path, content: bytes, undo: ExitStack) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        undo.callback(path.unlink, missing_ok=True)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def read_recording(folder: Path) -> tuple[Manifest, list[StoredAnswer]]:
    with _reading(folder / MANIFEST):
        manifest = _manifest(folder / MANIFEST)
    with _reading(folder / ANSWERS):
        lines = _unpacked(folder / ANSWERS).splitlines()
        rows = {number: line for number, line in enumerate(lines, 1) if line.strip()}
        if len(rows) != manifest.answers:
            raise ValueError(f"it holds {len(rows)} answers, not {manifest.answers}")
    answers = []
    for number, row in rows.items():
        with _reading(f"line {number} of {folder / ANSWERS}"):
            answers.append(StoredAnswer.model_validate_json(row))
    return manifest, from_version_1(answers) if manifest.version == 1 else answers


def _unpacked(path: Path) -> bytes:
    with gzip.open(path) as file:
        # Measured first, so that a file past the limit is never held in memory.
        if file.seek(_MAX_BYTES + 1) > _MAX_BYTES:
            raise ValueError(f"it unpacks to over {_MAX_BYTES // 10**6:,} MB")
        file.rewind()
        return file.read()


def _manifest(path: Path) -> Manifest:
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
def _reading(where: Path | str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, RecursionError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(
            f"The recording is damaged at {where}: {fault_in(error)}.",
            "Copy it again from the original, or record it anew.",
        ) from error
    except OSError as error:
        raise UsageError(
            f"Cannot read {where}: {error.strerror}.",
            f"A recording needs both {MANIFEST} and {ANSWERS}, readable by you.",
        ) from error


def fault_in(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return one_line(str(error), 200)
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    return one_line(f"{field}: {first['msg']}".removeprefix(": "), 200)
