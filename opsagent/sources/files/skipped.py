"""Says what was passed over in a folder, and how to have it read."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from opsagent.domain.evidence import Gap
from opsagent.sources.recording.location import recording_among
from opsagent.util.units import counted, listed

# Documents, pictures, scripts and settings cannot show how a service fared.
_NO_TELEMETRY = re.compile(
    r"(?i)^(?:\.|readme|licen[cs]e|notes?\b|changelog|makefile|dockerfile|thumbs\.db|desktop\.ini)"
    r"|\.(?:md|markdown|rst|adoc|pdf|docx?|html?|png|jpe?g|gif|svg|webp|sh|py|sql|toml|ini|conf"
    r"|cfg|lock|pid)$"
)


def skipped_notes(skipped: Sequence[Path]) -> Iterator[Gap]:
    folders = [path for path in skipped if os.path.isdir(path)]  # noqa: PTH112 - never raises
    if recordings := [str(path) for path in folders if recording_among([path])]:
        what = f"{counted(len(recordings), 'recording')}: {listed(recordings)}"
        yield Gap(text=f"Skipped {what}. Give a recording to --from alone.")
    if others := [path for path in folders if str(path) not in recordings]:
        what = f"{counted(len(others), 'subfolder')}: {listed([path.name for path in others])}"
        inside = (Path(name) for one in others for *_, names in os.walk(one) for name in names)
        text = f"Skipped {what}. Subfolders are not read, so pass each one with --from."
        yield Gap(text=text, blind=any(map(_may_hold_telemetry, inside)))
    files = [path for path in skipped if path not in folders]
    for blind in (True, False):
        if names := [path.name for path in files if _may_hold_telemetry(path) is blind]:
            text = f"Skipped {counted(len(names), 'file')} in no known format: {listed(names)}."
            yield Gap(text=text, blind=blind)


def _may_hold_telemetry(file: Path) -> bool:
    return not _NO_TELEMETRY.search(file.name)
