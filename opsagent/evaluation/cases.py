"""Finds labelled cases and reads each case.json, keeping its question apart from its answer."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import TypeVar
from zoneinfo import ZoneInfo

from opsagent.errors import UsageError
from opsagent.sources.recording.location import CASE_FILE, MANIFEST_FILE
from opsagent.timeparse.zones import read_zone
from opsagent.util.text import one_line
from opsagent.util.units import listed

_CASE_FOLDER_FIX = f"A case is a folder with {CASE_FILE} beside exported files or a recording."

_TRUTH_KEY = "root_cause_service"
_TIME_FIX = 'Write a time such as "2026-03-10T22:03:00+01:00", or Unix seconds.'
_FIX_BY_KEY = {
    _TRUTH_KEY: "Name the service at fault, or write null without quotes where nothing was wrong.",
    "fault": 'Write what went wrong, such as "memory".',
    "onset": _TIME_FIX,
    "question": 'Write one such as "why is checkout slow?".',
    "symptom_service": "Name the service where the trouble showed.",
    "ask_at": _TIME_FIX,
    "timezone": 'Write an IANA name such as "Europe/Berlin".',
}
_MAX_LABEL_BYTES = 10**6
_UNIX_SECONDS = re.compile(r"\d{9,10}(\.\d+)?")

_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class Case:
    path: Path
    name: str  # its path, relative to the folder that holds all cases
    folder: str  # the parent of `name`


@dataclass(frozen=True, slots=True)
class CaseQuestion:
    """The part of a case that the investigating process may see."""

    text: str | None = None
    service: str | None = None
    at: float | None = None
    timezone: str | None = None


@dataclass(frozen=True, slots=True)
class CaseAnswer:
    service: str | None
    fault: str | None = None
    onset: float | None = None


class LabelError(UsageError):
    """A case.json that cannot be used."""

    answer: CaseAnswer | None = None  # set if at least the service could be read


def find_cases(roots: Sequence[Path], warn: Callable[[str], None]) -> list[Case]:
    """Return the cases in or under `roots`, each once however often it is named or linked."""
    seen: set[Path] = set()
    paths = [path for root in roots for path in _case_folders(_readable_folder(root), seen, warn)]
    if not paths:
        given = one_line(listed([str(root) for root in roots]))
        raise UsageError(f"There is no {CASE_FILE} in or under {given}.", _CASE_FOLDER_FIX)
    # Links are not resolved: a folder of links to cases is a set of its own.
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    top = Path(os.path.commonpath([absolute.parent for absolute in absolute_paths]))
    names = [absolute.relative_to(top) for absolute in absolute_paths]
    return [
        Case(path, name.as_posix(), name.parent.as_posix())
        for path, name in zip(paths, names, strict=True)
    ]


def read_label(folder: Path) -> tuple[CaseQuestion, CaseAnswer]:
    """Read the question and the known answer from the folder's case.json."""
    path = folder / CASE_FILE
    fields = _load_fields(path)

    def read(key: str, parse: Callable[[object], _Value]) -> _Value | None:
        value = fields.get(key)
        try:
            return None if value is None or (value == "" and key != _TRUTH_KEY) else parse(value)
        except ValueError as error:
            shown = one_line(json.dumps(value, ensure_ascii=False), 60)
            raise LabelError(f'{path}: "{key}" is {shown}, {error}.', _FIX_BY_KEY[key]) from None

    if _TRUTH_KEY not in fields:
        raise LabelError(f'{path}: "{_TRUTH_KEY}" is missing.', _FIX_BY_KEY[_TRUTH_KEY])
    service = read(_TRUTH_KEY, _parse_service)
    try:
        _check_spelling(path, fields)
        zone = read("timezone", _parse_zone)
        at, onset = (read(key, partial(_parse_time, zone=zone)) for key in ("ask_at", "onset"))
        question = CaseQuestion(
            read("question", _parse_text),
            read("symptom_service", _parse_text),
            at,
            zone.key if zone else None,
        )
        return question, CaseAnswer(service, read("fault", _parse_text), onset)
    except LabelError as error:
        error.answer = CaseAnswer(service)
        raise


def _readable_folder(root: Path) -> Path:
    # Never echo a URL: `Path` has dropped its second slash, so its password would not be masked.
    if str(root).lower().startswith(("http:/", "https:/")):
        raise UsageError("eval takes folders, not an address.", _CASE_FOLDER_FIX)
    folder = root.parent if root.name == CASE_FILE and os.path.lexists(root) else root
    try:
        os.scandir(folder).close()
    except OSError as error:
        problem = f"Cannot read {one_line(str(root))}: {error.strerror}."
        raise UsageError(problem, _CASE_FOLDER_FIX) from error
    return folder


def _case_folders(root: Path, seen: set[Path], warn: Callable[[str], None]) -> Iterator[Path]:
    unreadable: list[OSError] = []
    for name, folders, files in os.walk(root, onerror=unreadable.append, followlinks=True):
        if (real := Path(name).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        if CASE_FILE in files:
            yield Path(name)
        elif MANIFEST_FILE in files:
            warn(f"Skipped {one_line(name)}: a recording with no {CASE_FILE}.")
    # An unreadable folder may be a case, and leaving it out would inflate the scores.
    yield from (Path(error.filename) for error in unreadable)


def _load_fields(path: Path) -> dict[str, object]:
    fix = f'Write one object, such as {{"{_TRUTH_KEY}": "checkout"}}.'
    try:
        if path.stat().st_size > _MAX_LABEL_BYTES or not path.is_file():
            raise ValueError("it must be a regular file of at most 1 MB")
        fields = json.loads(path.read_bytes(), object_pairs_hook=_reject_conflicting_keys)
    except OSError as error:
        raise LabelError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise LabelError(f"{path} is not UTF-8.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise LabelError(f"{path} is not valid JSON: {one_line(str(error), 120)}.", fix) from None
    if not isinstance(fields, dict):
        raise LabelError(f"{path} holds no JSON object.", fix)
    return fields


def _reject_conflicting_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f'"{key}" is given twice')
    return fields


def _check_spelling(path: Path, fields: dict[str, object]) -> None:
    """Reject a key that looks like a typo, as it would silently change the score. Allow others."""
    absent = [key for key in _FIX_BY_KEY if key not in fields]
    for key in (key for key in fields if key not in _FIX_BY_KEY):
        if meant := get_close_matches(key.lower(), absent, 1, cutoff=0.8):
            raise LabelError(f'{path}: "{key}" is not a known key.', f'Did you mean "{meant[0]}"?')


def _parse_text(value: object) -> str:
    if not (isinstance(value, str) and (text := one_line(value))):
        raise ValueError("which is empty" if isinstance(value, str) else "which is not text")
    return text


def _parse_service(value: object) -> str:
    if (name := _parse_text(value)).lower() in ("null", "none", "n/a", "-"):
        raise ValueError("which is not a service")
    return name


def _parse_zone(value: object) -> ZoneInfo:
    try:
        return read_zone(_parse_text(value))
    except UsageError:
        raise ValueError("which is not a known time zone") from None


def _parse_time(value: object, zone: ZoneInfo | None) -> float:
    """Parse an absolute time. A relative one would not mean the same on every day and machine."""
    if _UNIX_SECONDS.fullmatch(text := str(value).strip()):
        return float(text)
    try:
        moment = datetime.fromisoformat(re.sub(r"\s*(UTC|Z)$", "Z", text.upper()))
    except ValueError:
        raise ValueError("which is not an ISO 8601 time") from None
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
