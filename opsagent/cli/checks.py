"""Flags that cannot go together."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opsagent.domain.errors import UsageError

if TYPE_CHECKING:
    from opsagent.sources.recording.run import RecordedRun


def check_one_place(demo: bool, files: bool, servers: bool) -> None:
    if demo + files + servers > 1:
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
