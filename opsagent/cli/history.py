"""`opsagent history`."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo

import typer
from typer import Argument, Option

from opsagent.cli import options
from opsagent.cli.console import Stderr, agrees, exiting_cleanly, screen_width, someone_is_there
from opsagent.cli.main import NoEchoCommand
from opsagent.cli.options import Format, PlainFormat, option
from opsagent.errors import OutputError, UsageError
from opsagent.util.units import counted

if TYPE_CHECKING:
    from opsagent.app.history import History
    from opsagent.domain.report import Report

EXAMPLES = """\b
Examples:
  opsagent history list --service checkout --since 30d
  opsagent history resolve INC-20260918-01 --cause "a lock on orders" --fix "rolled back 2.14.0"

\b
Exit codes: 0 done, 2 wrong usage or no such id, 4 the history or the output cannot be used,
70 internal fault, 130 interrupted.
"""

AllContexts = Annotated[bool, Option("--all-contexts", help="Not only the current context's.")]


@contextmanager
def opened(
    context: str | None, all_contexts: bool = False, tz: str | None = None
) -> Iterator[tuple["History", ZoneInfo, Stderr]]:
    with exiting_cleanly() as stderr:
        from opsagent.app.history import History
        from opsagent.app.runtime import RunOptions
        from opsagent.cli.output import load_runtime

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


def list_conversations(
    context: options.ContextFlag = None,
    all_contexts: AllContexts = False,
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL,
) -> None:
    """List the named conversations, the latest first."""
    with opened(context, all_contexts) as (history, zone, stderr):
        from opsagent.cli.output import deliver
        from opsagent.render.tables import conversations_json, conversations_text

        used = history.conversations()
        if output_format is PlainFormat.JSON:
            deliver(conversations_json(used, zone), Format.JSON)
        elif used:
            deliver(conversations_text(used, zone, all_contexts), Format.TERMINAL)
        else:
            stderr.say("No conversation found." + elsewhere(all_contexts))


def forget(
    name: Annotated[str, Argument(metavar="NAME", help="As given to --conversation.")],
    demo: Annotated[bool, Option("--demo", help="The demo's of that name.")] = False,
    context: options.ContextFlag = None,
) -> None:
    """Erase what a named conversation remembers."""
    with opened(context) as (history, _, stderr):
        keys = [k for k in history.conversations() if (k.name, k.demo) == (name.strip(), demo)]
        if not keys:
            raise UsageError(
                f"This context has no {'demo ' * demo}conversation {name!r}.",
                "See `opsagent history conversations`. One of the demo needs --demo.",
            )
        history.forget(keys)
        stderr.say(f"Forgot the conversation {keys[0].name}.")


class SavedVerdict(StrEnum):
    INCIDENT = "incident"
    HEALTHY = "healthy"
    INCONCLUSIVE = "inconclusive"


Id = Annotated[str, Argument(metavar="ID", help="Such as INC-20260918-01.")]
Output = Annotated[Path | None, options.output_option("Write here, not to standard output.")]


def list_investigations(
    service: Annotated[
        str | None, option("--service", "NAME", "Only where it was blamed, hurt or asked about.")
    ] = None,
    verdict: Annotated[
        SavedVerdict | None, option("--verdict", "VERDICT", "incident, healthy or inconclusive.")
    ] = None,
    since: Annotated[
        str | None, option("--since", "WHEN", "Only runs since then: 12h, 30d or a date.")
    ] = None,
    limit: Annotated[int, Option("--limit", metavar="N", min=0, help="0 lists all.")] = 20,
    context: options.ContextFlag = None,
    all_contexts: AllContexts = False,
    tz: options.TzFlag = None,
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL,
) -> None:
    """List saved investigations, the latest first."""
    with opened(context, all_contexts, tz) as (history, zone, stderr):
        from opsagent.cli.output import deliver
        from opsagent.render.tables import entries_json, entries_text

        found = history.entries(service, verdict, since)
        shown = found[: limit or None]
        if output_format is PlainFormat.JSON:
            deliver(entries_json(shown, len(found), zone), Format.JSON)
        else:
            deliver(entries_text(shown, zone, all_contexts, screen_width()), Format.TERMINAL)
        if len(shown) < len(found):
            stderr.say(f"{len(shown)} of {len(found):,}; --limit 0 lists all.")
        elif not found and output_format is PlainFormat.TERMINAL:
            stderr.say("No investigation found." + elsewhere(all_contexts))


def show(
    id_: Id,
    named_format: options.FormatFlag = None,
    output: options.OutputFlag = None,
    context: options.ContextFlag = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show all the evidence and its queries.")
    ] = False,
) -> None:
    """Show a saved report, with its resolution."""
    with opened(context) as (history, zone, _):
        from opsagent.cli.output import deliver, write
        from opsagent.render.tables import shown_json

        entry, written = history.opened(id_)
        report = saved_report(entry.id, written)
        output_format = options.format_for(named_format, output)
        if output_format is Format.JSON:
            deliver(shown_json(entry, written, zone), Format.JSON, output)
        else:
            write(report, output_format, output, verbose, entry.as_past())


def export(
    id_: Annotated[
        str | None, Argument(metavar="[ID]", help="Without one: all, with their resolutions.")
    ] = None,
    output: Output = None,
    context: options.ContextFlag = None,
    all_contexts: AllContexts = False,
) -> None:
    """Print a report's JSON exactly as it was saved."""
    with opened(context, all_contexts) as (history, zone, _):
        from opsagent.cli.output import deliver
        from opsagent.render.tables import archive_json

        text = archive_json(history.all_opened(), zone) if id_ is None else history.opened(id_)[1]
        deliver(text, Format.JSON, output)


def resolve(
    id_: Id,
    cause: Annotated[str | None, option("--cause", "TEXT", "What it really was.")] = None,
    fix: Annotated[str | None, option("--fix", "TEXT", "What fixed it.")] = None,
    context: options.ContextFlag = None,
) -> None:
    """Record the cause and the fix, for later reports to cite."""
    with opened(context) as (history, _, stderr):
        entry = history.resolve(id_, cause, fix)
        stderr.say(f"{entry.id} is {'no longer ' * (entry.resolved is None)}resolved.")


def delete(
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", show_default=False)] = None,
    before: Annotated[
        str | None, option("--before", "WHEN", "All runs before then: 90d or a date.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="All of the context's.")] = False,
    context: options.ContextFlag = None,
    all_contexts: AllContexts = False,
    yes: options.YesFlag = False,
) -> None:
    """Erase investigations, and the conversations that cite them."""
    with opened(context, all_contexts) as (history, _, stderr):
        if bool(ids) + (before is not None) + everything != 1:
            raise UsageError("It is not clear what to delete.", "Give ids, or --before, or --all.")
        found = [history.opened(one)[0] for one in ids] if ids else history.entries(before=before)
        doomed = list(dict.fromkeys(one.id for one in found))
        what = doomed[0] if len(doomed) == 1 else counted(len(doomed), "investigation")
        if doomed and not (yes or (ids and len(doomed) == 1)):
            _confirm(f"Delete {what}")
        forgotten = history.delete(doomed) if doomed else []
        stderr.say(f"Deleted {what}.")
        for key in forgotten:
            stderr.say(f"Forgot the conversation {key.name}, which cited what was deleted.")


def _confirm(deed: str) -> None:
    if not someone_is_there():
        raise UsageError(f"{deed}? There is no terminal to ask on.", "Add --yes.")
    if not agrees(f"{deed} for good?"):
        raise UsageError("Nothing was deleted.")


app = typer.Typer(rich_markup_mode=None, no_args_is_help=True)
app.command("list", cls=NoEchoCommand)(list_investigations)
app.command("show", cls=NoEchoCommand)(show)
app.command("export", cls=NoEchoCommand)(export)
app.command("resolve", cls=NoEchoCommand)(resolve)
app.command("delete", cls=NoEchoCommand)(delete)
app.command("conversations", cls=NoEchoCommand)(list_conversations)
app.command("forget", cls=NoEchoCommand)(forget)
