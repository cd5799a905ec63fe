"""Finds the cases under the folders given."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opsagent.errors import UsageError
from opsagent.sources.recording.location import CASE, MANIFEST
from opsagent.util.text import one_line
from opsagent.util.units import listed

_FIX = f"A case is a folder with {CASE} beside exported files or a recording."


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
