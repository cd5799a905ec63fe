"""Says what was passed over in a folder, and how to have it read."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from opsagent.domain.evidence import Gap
from opsagent.domain.units import counted, listed
from opsagent.sources.recording.location import recording_among


def skipped_notes(skipped: Sequence[Path]) -> Iterator[Gap]:
    folders = [path for path in skipped if os.path.isdir(path)]  # noqa: PTH112 - never raises
    if recordings := [str(path) for path in folders if recording_among([path])]:
        what = f"{counted(len(recordings), 'recording')}: {listed(recordings)}"
        yield Gap(text=f"Skipped {what}. Give a recording to --from alone.")
    if others := [path.name for path in folders if str(path) not in recordings]:
        what = f"{counted(len(others), 'subfolder')}: {listed(others)}"
        yield Gap(text=f"Skipped {what}. Give each a --from of its own.")
    if files := [path.name for path in skipped if path not in folders]:
        yield Gap(
            text=f"Skipped {counted(len(files), 'file')} in no known format: {listed(files)}."
        )
