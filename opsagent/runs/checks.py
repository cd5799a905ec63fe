"""Flags that cannot go together."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opsagent.errors import UsageError
from opsagent.settings.files import expanded

if TYPE_CHECKING:
    from opsagent.sources.recording.location import RecordedRun


def check_one_place(demo: bool, paths: Sequence[Path], servers: bool) -> None:
    # A path has lost the address's second slash, without which a password is not masked.
    if any(str(path).lower().startswith(("http:/", "https:/")) for path in paths):
        raise UsageError(
            "--from takes files, not an address.", "For a server, give --prometheus or --loki."
        )
    if demo + bool(paths) + servers > 1:
        raise UsageError(
            "--demo, --from, and --prometheus or --loki are different places to read from.",
            "Give one of the three.",
        )


def check_narrowing(
    namespaces: Sequence[str], labels: Sequence[str], replayed: "RecordedRun | None" = None
) -> None:
    """Without a server, they may only repeat what a recording was made with."""
    made_with = (replayed.namespaces, replayed.labels) if replayed else ((), ())
    for given, recorded in zip((namespaces, labels), made_with, strict=True):
        if given and set(given) != set(recorded):
            raise UsageError(
                "--namespace and --label narrow the queries to a server, and there is none.",
                "Leave them out with --from or --demo.",
            )


def check_runbooks(folders: Sequence[Path]) -> None:
    for folder in folders:
        if not os.path.exists(expanded(folder)):  # noqa: PTH110 - never raises, unlike Path's
            raise UsageError(
                f"There is no folder {folder}.", "Give --runbooks a folder of Markdown or text."
            )
