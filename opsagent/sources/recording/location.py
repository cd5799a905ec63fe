"""Where a recording is, and where one may go. Every run with --from imports this."""

import os
from collections.abc import Sequence
from pathlib import Path

from opsagent.errors import UsageError

MANIFEST = "opsagent-recording.json"
ANSWERS = "opsagent-answers.jsonl.gz"
CASE = "case.json"  # the known answer, for `opsagent eval`; no investigation may read it


def recording_among(paths: Sequence[Path]) -> Path | None:
    folder = next(filter(None, map(_folder_of, paths)), None)
    if folder and any(
        os.path.realpath(_folder_of(p) or p) != os.path.realpath(folder) for p in paths
    ):
        raise UsageError(
            f"{folder} is a recording, which cannot be read together with other paths.",
            "Give it to --from alone.",
        )
    return folder


def _folder_of(path: Path) -> Path | None:
    if path.name in (MANIFEST, ANSWERS):
        return path.parent
    return path if any(os.path.lexists(path / name) for name in (MANIFEST, ANSWERS)) else None


def check_vacant(folder: Path) -> None:
    fix = "Give --record a new or empty folder; nothing is ever overwritten."
    try:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.", fix)
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty.", fix)
    except OSError:
        return  # missing, or out of reach: that must not cost the report
