"""Finds the runbooks in some folders, and reads one."""

import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opsagent.domain.events import Context
from opsagent.errors import SourceError
from opsagent.util.text import printable

_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".text", ".rst")
_TWO_HAN = re.compile(rb"[\xa1-\xfe]{4}")
_MAX_BYTES = 1_000_000  # some 300 pages: more is a dump, not a runbook


@dataclass(frozen=True, slots=True)
class RunbookFile:
    path: str
    name: str  # as it is cited
    stamp: str  # changes whenever the file does


def files_in(folders: Sequence[Path], context: Context) -> list[RunbookFile]:
    """Each once, however many links lead to it. A folder may also be a single file."""
    seen: set[tuple[int, int]] = set()
    distinct = len({folder.name for folder in folders}) == len(folders)
    files: list[RunbookFile] = []
    for folder in folders:
        name = folder.name if distinct else str(folder)
        try:
            if folder.is_file():
                files.append(_file(str(folder), name, folder.stat()))
            else:
                os.scandir(folder).close()
                files += _walk(str(folder), f"{name}/" * (len(folders) > 1), seen, context)
        except OSError as error:
            raise SourceError(
                f"Cannot read the runbooks in {folder}: {error.strerror}.",
                "Check --runbooks, OPSAGENT_RUNBOOKS and the runbooks setting.",
            ) from None
    return files


def _walk(
    root: str, prefix: str, seen: set[tuple[int, int]], context: Context
) -> Iterator[RunbookFile]:
    waiting = [(root, prefix)]
    while waiting:
        context.deadline.check()
        folder, prefix = waiting.pop()
        try:
            if not _is_new(Path(folder).stat(), seen):
                continue
            entries = sorted(os.scandir(folder), key=lambda one: (one.is_symlink(), one.name))
        except OSError as error:
            context.note_gap(f"Skipped the runbooks in {folder}: {error.strerror}.")
            continue
        inner = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "node_modules":
                continue
            try:
                status = entry.stat()
            except OSError:  # a link to nowhere, or a file that has just gone
                continue
            wanted = stat.S_ISREG(status.st_mode) and entry.name.lower().endswith(_SUFFIXES)
            if stat.S_ISDIR(status.st_mode):
                inner.append((entry.path, f"{prefix}{entry.name}/"))
            elif wanted and _is_new(status, seen):
                yield _file(entry.path, prefix + entry.name, status)
        waiting += reversed(inner)


def _is_new(status: os.stat_result, seen: set[tuple[int, int]]) -> bool:
    known = (identity := (status.st_dev, status.st_ino)) in seen
    seen.add(identity)
    return not (known and status.st_ino)  # some file systems give every file the number 0


def _file(path: str, name: str, status: os.stat_result) -> RunbookFile:
    return RunbookFile(path, name, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def read(file: RunbookFile) -> tuple[str, str]:
    """Its text, and what is wrong with it, if anything is."""
    try:
        with Path(file.path).open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        return "", f"was skipped: {error.strerror}"
    if len(data) > _MAX_BYTES:
        return "", "was skipped: it is over 1 MB"
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text and text.count("\0") + text.count("\ufffd") > len(text) / 100:  # not a stray
        return "", "was skipped: it is not text"
    if "\ufffd" in text and (chinese := _as_gbk(data, text)):
        return printable(chinese), "is not UTF-8, so it was read as GBK"
    return printable(text), "is not UTF-8, so some characters were lost" * ("\ufffd" in text)


def _as_gbk(data: bytes, as_utf8: str) -> str | None:
    """What Chinese Windows saves. A stray byte or a Western accent is no sign of it."""
    mostly_lost = 2 * as_utf8.count("\ufffd") > sum(not one.isascii() for one in as_utf8)
    text = data.decode("gb18030", errors="replace")
    return text if mostly_lost and "\ufffd" not in text and _TWO_HAN.search(data) else None
