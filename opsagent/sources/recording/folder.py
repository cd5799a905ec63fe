"""Writes a recording's two files, and reads them back."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from opsagent.errors import OutputError, UsageError
from opsagent.sources.recording.format import FORMAT, VERSION, Manifest, StoredAnswer
from opsagent.sources.recording.location import ANSWERS, MANIFEST
from opsagent.sources.recording.upgrade import from_version_1
from opsagent.util.text import one_line

_MAX_BYTES = 10**9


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
