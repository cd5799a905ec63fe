"""What the `history` commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo

from typer import Option

from opsagent.cli.exits import Stderr, exiting_cleanly
from opsagent.errors import OutputError

if TYPE_CHECKING:
    from opsagent.app.history import History
    from opsagent.domain.report import Report

AllContexts = Annotated[bool, Option("--all-contexts", help="Not only the current context's.")]


@contextmanager
def opened(
    context: str | None, all_contexts: bool = False, tz: str | None = None
) -> Iterator[tuple["History", ZoneInfo, Stderr]]:
    with exiting_cleanly() as stderr:
        from opsagent.app.history import History
        from opsagent.app.runtime import RunOptions
        from opsagent.cli.desk import load_runtime

        with load_runtime(RunOptions(context=context, tz=tz), stderr) as desk:
            zone = desk.clock(None)[1]
        yield History(desk, all_contexts), zone, stderr


def saved_report(id_: str, written: str) -> "Report":
    from opsagent.store.incidents import read_report

    if not (report := read_report(written)):
        raise OutputError(
            f"This opsagent cannot read the report of {id_}.",
            f"`opsagent history export {id_}` gives it as it was written.",
        )
    return report


def elsewhere(all_contexts: bool) -> str:
    return "" if all_contexts else " --all-contexts looks in every context."
