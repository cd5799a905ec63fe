"""What the `history` commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo

from typer import Option

from opsagent.cli.exits import Stderr, exiting_cleanly

if TYPE_CHECKING:
    from opsagent.runs.history import History

AllContexts = Annotated[bool, Option("--all-contexts", help="Not only the current context's.")]


@contextmanager
def opened(
    context: str | None, all_contexts: bool = False, tz: str | None = None
) -> Iterator[tuple["History", ZoneInfo, Stderr]]:
    with exiting_cleanly() as stderr:
        from opsagent.cli.desk import desk_for
        from opsagent.runs.choices import Choices
        from opsagent.runs.history import History

        with desk_for(Choices(context=context, tz=tz), stderr) as desk:
            zone = desk.clock(None)[1]
        yield History(desk, all_contexts), zone, stderr


def elsewhere(all_contexts: bool) -> str:
    return "" if all_contexts else " --all-contexts looks in every context."
