"""`opsagent history`. The work is imported only once the flags have been read."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo

import typer
from typer import Argument, Option

from opsagent.app.options import RunOptions
from opsagent.cli.console import Stderr, can_prompt, confirm, exiting_cleanly, screen_width
from opsagent.cli.main import NoEchoCommand
from opsagent.cli.options import (
    Format,
    FormatFlag,
    OutputFlag,
    PlainFormat,
    PlainFormatFlag,
    YesFlag,
    format_for,
    option,
    output_option,
    with_flags,
)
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

AllContexts = Annotated[bool, Option("--all-contexts", help="Include every context.")]


@contextmanager
def _open_history(
    options: RunOptions, all_contexts: bool = False
) -> Iterator[tuple["History", ZoneInfo, Stderr]]:
    with exiting_cleanly() as stderr:
        from opsagent.app.history import History
        from opsagent.cli.output import load_runtime

        with load_runtime(options, stderr) as runtime:
            zone = runtime.clock()[1]
        yield History(runtime, all_contexts), zone, stderr


def saved_report(id_: str, written: str) -> "Report":
    """Parse a report from the history, or raise an error that says how to get its JSON."""
    from opsagent.store.incidents import read_report

    if not (report := read_report(written)):
        raise OutputError(
            f"This opsagent cannot read the report of {id_}.",
            f"`opsagent history export {id_}` gives it as it was written.",
        )
    return report


def _all_contexts_hint(all_contexts: bool) -> str:
    return "" if all_contexts else " --all-contexts looks in every context."


@with_flags("context")
def list_conversations(
    all_contexts: AllContexts = False,
    output_format: PlainFormatFlag = PlainFormat.TERMINAL,
    *,
    options: RunOptions,
) -> None:
    """List the named conversations, the latest first."""
    with _open_history(options, all_contexts) as (history, zone, stderr):
        from opsagent.cli.output import write_text
        from opsagent.render.tables import conversations_json, conversations_text

        used = history.conversations()
        if output_format is PlainFormat.JSON:
            write_text(conversations_json(used, zone), Format.JSON)
        elif used:
            write_text(conversations_text(used, zone, all_contexts), Format.TERMINAL)
        else:
            stderr.say("No conversation found." + _all_contexts_hint(all_contexts))


@with_flags("context")
def forget(
    name: Annotated[str, Argument(metavar="NAME", help="As given to --conversation.")],
    demo: Annotated[
        bool, Option("--demo", help="Forget the demo's conversation of that name.")
    ] = False,
    *,
    options: RunOptions,
) -> None:
    """Erase what a named conversation remembers."""
    with _open_history(options) as (history, _, stderr):
        keys = [k for k in history.conversations() if (k.name, k.demo) == (name.strip(), demo)]
        if not keys:
            raise UsageError(
                f"This context has no {'demo ' * demo}conversation {name!r}.",
                "See `opsagent history conversations`. For the demo's, add --demo.",
            )
        history.forget(keys)
        stderr.say(f"Forgot the conversation {keys[0].name}.")


class SavedVerdict(StrEnum):
    INCIDENT = "incident"
    HEALTHY = "healthy"
    INCONCLUSIVE = "inconclusive"


Id = Annotated[str, Argument(metavar="ID", help="Such as INC-20260918-01.")]
Output = Annotated[Path | None, output_option("Write here, not to standard output.")]


@with_flags("context", "tz")
def list_investigations(
    service: Annotated[
        str | None, option("--service", "NAME", "Only runs that blamed, named or saw harm in it.")
    ] = None,
    verdict: Annotated[
        SavedVerdict | None, option("--verdict", "VERDICT", "incident, healthy or inconclusive.")
    ] = None,
    since: Annotated[
        str | None, option("--since", "WHEN", "Only runs since then: 12h, 30d or a date.")
    ] = None,
    limit: Annotated[int, Option("--limit", metavar="N", min=0, help="0 lists all.")] = 20,
    all_contexts: AllContexts = False,
    output_format: PlainFormatFlag = PlainFormat.TERMINAL,
    *,
    options: RunOptions,
) -> None:
    """List saved investigations, the latest first."""
    with _open_history(options, all_contexts) as (history, zone, stderr):
        from opsagent.cli.output import write_text
        from opsagent.render.tables import entries_json, entries_text

        entries = history.entries(service, verdict, since)
        shown = history.masked(entries[: limit or None])
        if output_format is PlainFormat.JSON:
            write_text(entries_json(shown, len(entries), zone), Format.JSON)
        else:
            write_text(entries_text(shown, zone, all_contexts, screen_width()), Format.TERMINAL)
        if len(shown) < len(entries):
            stderr.say(f"{len(shown)} of {len(entries):,}; --limit 0 lists all.")
        elif not entries and output_format is PlainFormat.TERMINAL:
            stderr.say("No investigation found." + _all_contexts_hint(all_contexts))


@with_flags("context")
def show(
    id_: Id,
    named_format: FormatFlag = None,
    output: OutputFlag = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show all the evidence and its queries.")
    ] = False,
    *,
    options: RunOptions,
) -> None:
    """Show a saved report, with its resolution."""
    with _open_history(options) as (history, zone, _):
        from opsagent.cli.output import write_report, write_text
        from opsagent.render.tables import stored_report_json

        entry, written = history.get_masked(id_)
        report = saved_report(entry.id, written)
        output_format = format_for(named_format, output)
        if output_format is Format.JSON:
            write_text(stored_report_json(entry, written, zone), Format.JSON, output)
        else:
            write_report(report, output_format, output, verbose, entry.as_past())


@with_flags("context")
def export(
    id_: Annotated[
        str | None, Argument(metavar="[ID]", help="Leave it out to export all reports.")
    ] = None,
    output: Output = None,
    all_contexts: AllContexts = False,
    *,
    options: RunOptions,
) -> None:
    """Print a report's JSON exactly as it was saved."""
    with _open_history(options, all_contexts) as (history, zone, _):
        from opsagent.cli.output import write_text
        from opsagent.render.tables import archive_json

        text = archive_json(history.get_all(), zone) if id_ is None else history.get(id_)[1]
        write_text(text, Format.JSON, output)


@with_flags("context")
def resolve(
    id_: Id,
    cause: Annotated[str | None, option("--cause", "TEXT", "What it really was.")] = None,
    fix: Annotated[str | None, option("--fix", "TEXT", "What fixed it.")] = None,
    *,
    options: RunOptions,
) -> None:
    """Record the cause and the fix, for later reports to cite."""
    with _open_history(options) as (history, _, stderr):
        entry = history.resolve(id_, cause, fix)
        stderr.say(f"{entry.id} is {'no longer ' * (entry.resolved is None)}resolved.")


@with_flags("context")
def delete(
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", show_default=False)] = None,
    before: Annotated[
        str | None, option("--before", "WHEN", "All runs before then: 90d or a date.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Delete all investigations of the context.")
    ] = False,
    all_contexts: AllContexts = False,
    yes: YesFlag = False,
    *,
    options: RunOptions,
) -> None:
    """Erase investigations, and the conversations that cite them."""
    with _open_history(options, all_contexts) as (history, _, stderr):
        if bool(ids) + (before is not None) + everything != 1:
            raise UsageError("It is not clear what to delete.", "Give ids, or --before, or --all.")
        entries = [history.get(id_)[0] for id_ in ids] if ids else history.entries(before=before)
        to_delete = list(dict.fromkeys(entry.id for entry in entries))
        what = to_delete[0] if len(to_delete) == 1 else counted(len(to_delete), "investigation")
        if to_delete and not (yes or (ids and len(to_delete) == 1)):
            _confirm_deletion(f"Delete {what}")
        forgotten = history.delete(to_delete) if to_delete else []
        stderr.say(f"Deleted {what}.")
        for key in forgotten:
            stderr.say(f"Forgot the conversation {key.name}, which cited what was deleted.")


def _confirm_deletion(action: str) -> None:
    if not can_prompt():
        raise UsageError(f"{action}? There is no terminal to ask on.", "Add --yes.")
    if not confirm(f"{action} for good?"):
        raise UsageError("Nothing was deleted.")


app = typer.Typer(rich_markup_mode=None, no_args_is_help=True)
app.command("list", cls=NoEchoCommand)(list_investigations)
app.command("show", cls=NoEchoCommand)(show)
app.command("export", cls=NoEchoCommand)(export)
app.command("resolve", cls=NoEchoCommand)(resolve)
app.command("delete", cls=NoEchoCommand)(delete)
app.command("conversations", cls=NoEchoCommand)(list_conversations)
app.command("forget", cls=NoEchoCommand)(forget)
