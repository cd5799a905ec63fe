"""Finds labelled cases, and reads their case.json."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar
from zoneinfo import ZoneInfo

from opsagent.errors import UsageError
from opsagent.sources.recording.location import CASE, MANIFEST
from opsagent.timeparse.zones import read_zone
from opsagent.util.text import one_line
from opsagent.util.units import listed

_FIX = f"A case is a folder with {CASE} beside exported files or a recording."

_TRUTH = "root_cause_service"
_A_TIME = 'Write a time such as "2026-03-10T22:03:00+01:00", or Unix seconds.'
_FIXES = {
    _TRUTH: "Name the service at fault, or write null without quotes where nothing was wrong.",
    "fault": 'Write what went wrong, such as "memory".',
    "onset": _A_TIME,
    "question": 'Write one such as "why is checkout slow?".',
    "symptom_service": "Name the service where the trouble showed.",
    "ask_at": _A_TIME,
    "timezone": 'Write an IANA name such as "Europe/Berlin".',
}
_MAX_BYTES = 10**6
_UNIX_SECONDS = re.compile(r"\d{9,10}(\.\d+)?")


@dataclass(frozen=True, slots=True)
class Case:
    path: Path
    name: str  # from the folder that holds all cases
    folder: str


def find_cases(roots: Sequence[Path], warn: Callable[[str], None]) -> list[Case]:
    """Each once, however often it is named or linked."""
    seen: set[Path] = set()
    paths = [path for root in roots for path in _under(_checked(root), seen, warn)]
    if not paths:
        given = one_line(listed([str(root) for root in roots]))
        raise UsageError(f"There is no {CASE} in or under {given}.", _FIX)
    # Links are not resolved: a folder of links to cases is a set of its own.
    wholes = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    top = Path(os.path.commonpath([whole.parent for whole in wholes]))
    names = [whole.relative_to(top) for whole in wholes]
    return [
        Case(path, name.as_posix(), name.parent.as_posix())
        for path, name in zip(paths, names, strict=True)
    ]


def _checked(root: Path) -> Path:
    # A path has lost the address's second slash, without which a password is not masked.
    if str(root).lower().startswith(("http:/", "https:/")):
        raise UsageError("eval takes folders, not an address.", _FIX)
    folder = root.parent if root.name == CASE and os.path.lexists(root) else root
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise UsageError(f"Cannot read {one_line(str(root))}: {error.strerror}.", _FIX) from error
    return folder


def _under(root: Path, seen: set[Path], warn: Callable[[str], None]) -> Iterator[Path]:
    shut: list[OSError] = []
    for name, folders, files in os.walk(root, onerror=shut.append, followlinks=True):
        if (real := Path(name).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        if CASE in files:
            yield Path(name)
        elif MANIFEST in files:
            warn(f"Skipped {one_line(name)}: a recording with no {CASE}.")
    # It may be a case, and leaving it out would flatter the figures.
    yield from (Path(error.filename) for error in shut)


Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class CaseAnswer:
    service: str | None
    fault: str | None = None
    onset: float | None = None


@dataclass(frozen=True, slots=True)
class CaseQuestion:
    """All of a case that the investigating process is told."""

    text: str | None = None
    service: str | None = None
    at: float | None = None
    timezone: str | None = None


class LabelError(UsageError):
    answer: CaseAnswer | None = None  # where at least the service could be read


def read_label(folder: Path) -> tuple[CaseQuestion, CaseAnswer]:
    path = folder / CASE
    fields = _fields(path)

    def read(key: str, parse: Callable[[object], Value]) -> Value | None:
        value = fields.get(key)
        try:
            return None if value is None or (value == "" and key != _TRUTH) else parse(value)
        except ValueError as error:
            shown = one_line(json.dumps(value, ensure_ascii=False), 60)
            raise LabelError(f'{path}: "{key}" is {shown}, {error}.', _FIXES[key]) from None

    if _TRUTH not in fields:
        raise LabelError(f'{path}: "{_TRUTH}" is missing.', _FIXES[_TRUTH])
    service = read(_TRUTH, _service)
    try:
        _check_spelling(path, fields)
        zone = read("timezone", _zone)
        at, onset = (read(key, lambda value: _instant(value, zone)) for key in ("ask_at", "onset"))
        question = CaseQuestion(
            read("question", _text), read("symptom_service", _text), at, zone.key if zone else None
        )
        return question, CaseAnswer(service, read("fault", _text), onset)
    except LabelError as error:
        error.answer = CaseAnswer(service)
        raise


def _fields(path: Path) -> dict[str, object]:
    fix = f'Write one object, such as {{"{_TRUTH}": "checkout"}}.'
    try:
        if path.stat().st_size > _MAX_BYTES or not path.is_file():
            raise ValueError("it is no file of at most 1 MB")
        fields = json.loads(path.read_bytes(), object_pairs_hook=_each_once)
    except OSError as error:
        raise LabelError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise LabelError(f"{path} is not UTF-8.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise LabelError(f"{path} is not valid JSON: {one_line(str(error), 120)}.", fix) from None
    if not isinstance(fields, dict):
        raise LabelError(f"{path} holds no JSON object.", fix)
    return fields


def _each_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f'"{key}" is given twice')
    return fields


def _check_spelling(path: Path, fields: dict[str, object]) -> None:
    """Other keys are the team's own, but a mistyped one would change the score unseen."""
    absent = [key for key in _FIXES if key not in fields]
    for key in (key for key in fields if key not in _FIXES):
        if meant := get_close_matches(key.lower(), absent, 1, cutoff=0.8):
            raise LabelError(f'{path}: "{key}" is no known key.', f'Did you mean "{meant[0]}"?')


def _text(value: object) -> str:
    if not (isinstance(value, str) and (text := one_line(value))):
        raise ValueError("which is empty" if isinstance(value, str) else "which is no text")
    return text


def _service(value: object) -> str:
    if (name := _text(value)).lower() in ("null", "none", "n/a", "-"):
        raise ValueError("which is no service")
    return name


def _zone(value: object) -> ZoneInfo:
    try:
        return read_zone(_text(value))
    except UsageError:
        raise ValueError("which is no known zone") from None


def _instant(value: object, zone: ZoneInfo | None) -> float:
    """Nothing relative: a case must mean the same on any day and machine."""
    if _UNIX_SECONDS.fullmatch(text := str(value).strip()):
        return float(text)
    try:
        moment = datetime.fromisoformat(re.sub(r"\s*(UTC|Z)$", "Z", text.upper()))
    except ValueError:
        raise ValueError("which is no ISO 8601 time") from None
    if not isinstance(value, str) or len(text) <= len("2026-03-10"):
        raise ValueError("which has no time of day")
    if not 1970 < moment.year < 3000:
        raise ValueError("which is out of range")
    if not moment.tzinfo:
        if not zone:
            raise ValueError('which has no offset, and there is no "timezone"')
        moment = moment.replace(tzinfo=zone)
        if moment.utcoffset() != moment.replace(fold=1).utcoffset():
            raise ValueError("which needs an offset, as the clocks changed then")
    return moment.astimezone(UTC).timestamp()
