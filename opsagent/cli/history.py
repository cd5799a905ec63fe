"""`opsagent history`. The work is imported only once the flags have been read."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo

import typer
from typer import Argument, Option

from opsagent.cli import options
from opsagent.cli.command import DiscreetCommand
from opsagent.cli.exits import Stderr, exiting_cleanly
from opsagent.cli.options import Format, PlainFormat, option
from opsagent.domain.errors import OutputError, UsageError
from opsagent.domain.units import counted

if TYPE_CHECKING:
    from opsagent.runs.history import History

EXAMPLES = """\b
Examples:
  opsagent history list --service checkout --since 30d
  opsagent history resolve INC-20260918-01 --cause "a lock on orders" --fix "rolled back 2.14.0"

\b
Exit codes: 0 done, 2 wrong usage or no such id, 4 the history or the output cannot be used,
70 internal fault, 130 interrupted.
"""


class Saved(StrEnum):
    INCIDENT = "incident"
    HEALTHY = "healthy"
    INCONCLUSIVE = "inconclusive"


Id = Annotated[str, Argument(metavar="ID", help="Such as INC-20260918-01.")]
AllContexts = Annotated[bool, Option("--all-contexts", help="Not only the current context's.")]
Output = Annotated[Path | None, option("--output", "FILE", "Write here, not to standard output.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]

app = typer.Typer(
    help="List, show, export, resolve and delete past investigations.",
    epilog=EXAMPLES,
    rich_markup_mode=None,
    no_args_is_help=True,
)


@contextmanager
def _history(
    context: str | None, all_contexts: bool = False, tz: str | None = None
) -> Iterator[tuple["History", ZoneInfo, Stderr]]:
    with exiting_cleanly() as stderr:
        from opsagent.cli.desk import desk_for
        from opsagent.runs.choices import Choices
        from opsagent.runs.history import History

        with desk_for(Choices(context=context, tz=tz), stderr) as desk:
            zone = desk.clock(None)[1]
        yield History(desk, all_contexts), zone, stderr


@app.command("list", cls=DiscreetCommand)
def list_(
    service: Annotated[
        str | None, option("--service", "NAME", "Only where it was blamed, hurt or asked about.")
    ] = None,
    verdict: Annotated[
        Saved | None, option("--verdict", "VERDICT", "incident, healthy or inconclusive.")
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
    with _history(context, all_contexts, tz) as (history, zone, stderr):
        from opsagent.cli.output import deliver
        from opsagent.render.history import entries_json, entries_text

        found = history.entries(service, verdict, since)
        shown = found[: limit or None]
        if output_format is PlainFormat.JSON:
            deliver(entries_json(shown, zone), Format.JSON)
        else:
            deliver(entries_text(shown, zone, all_contexts), Format.TERMINAL)
        if len(shown) < len(found):
            stderr.say(f"{len(shown)} of {len(found):,}; --limit 0 lists all.")
        elif not found and output_format is PlainFormat.TERMINAL:
            stderr.say("No investigation found." + _elsewhere(all_contexts))


@app.command(cls=DiscreetCommand)
def show(
    id_: Id,
    output_format: Annotated[
        Format, option("--format", "FORMAT", "terminal (the default), json or markdown.")
    ] = Format.TERMINAL,
    output: Output = None,
    context: options.ContextFlag = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show all the evidence and its queries.")
    ] = False,
) -> None:
    """Show a saved report, with its resolution."""
    with _history(context) as (history, zone, _):
        from opsagent.cli.output import deliver, write
        from opsagent.render.history import shown_json
        from opsagent.store.tolerant import read_report

        entry, written = history.opened(id_)
        if not (report := read_report(written)):
            raise OutputError(
                f"This opsagent cannot read the report of {entry.id}.",
                f"`opsagent history export {entry.id}` gives it as it was written.",
            )
        if output_format is Format.JSON:
            deliver(shown_json(entry, written, zone), Format.JSON, output)
        else:
            write(report, output_format, output, verbose, entry.as_past())


@app.command(cls=DiscreetCommand)
def export(
    id_: Annotated[
        str | None, Argument(metavar="[ID]", help="Without one: all, with their resolutions.")
    ] = None,
    output: Output = None,
    context: options.ContextFlag = None,
    all_contexts: AllContexts = False,
) -> None:
    """Print a report's JSON exactly as it was saved."""
    with _history(context, all_contexts) as (history, zone, _):
        from opsagent.cli.output import deliver
        from opsagent.render.history import archive_json

        text = archive_json(history.all_opened(), zone) if id_ is None else history.opened(id_)[1]
        deliver(text, Format.JSON, output)


@app.command(cls=DiscreetCommand)
def resolve(
    id_: Id,
    cause: Annotated[str | None, option("--cause", "TEXT", "What it really was.")] = None,
    fix: Annotated[str | None, option("--fix", "TEXT", "What fixed it.")] = None,
    context: options.ContextFlag = None,
) -> None:
    """Record the cause and the fix, for later reports to cite."""
    with _history(context) as (history, _, stderr):
        entry = history.resolve(id_, cause, fix)
        stderr.say(f"{entry.id} is {'no longer ' * (entry.resolved is None)}resolved.")


@app.command(cls=DiscreetCommand)
def delete(
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", show_default=False)] = None,
    before: Annotated[
        str | None, option("--before", "WHEN", "All runs before then: 90d or a date.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="All of the context's.")] = False,
    context: options.ContextFlag = None,
    all_contexts: AllContexts = False,
    yes: Yes = False,
) -> None:
    """Erase investigations, and the conversations that cite them."""
    with _history(context, all_contexts) as (history, _, stderr):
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


@app.command(cls=DiscreetCommand)
def conversations(
    context: options.ContextFlag = None,
    all_contexts: AllContexts = False,
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL,
) -> None:
    """List the named conversations, the latest first."""
    with _history(context, all_contexts) as (history, zone, stderr):
        from opsagent.cli.output import deliver
        from opsagent.render.history import conversations_json, conversations_text

        used = history.conversations()
        if output_format is PlainFormat.JSON:
            deliver(conversations_json(used, zone), Format.JSON)
        elif used:
            deliver(conversations_text(used, zone, all_contexts), Format.TERMINAL)
        else:
            stderr.say("No conversation found." + _elsewhere(all_contexts))


@app.command(cls=DiscreetCommand)
def forget(
    name: Annotated[str, Argument(metavar="NAME", help="As given to --conversation.")],
    demo: Annotated[bool, Option("--demo", help="The demo's of that name.")] = False,
    context: options.ContextFlag = None,
) -> None:
    """Erase what a named conversation remembers."""
    with _history(context) as (history, _, stderr):
        keys = [k for k in history.conversations() if (k.name, k.demo) == (name.strip(), demo)]
        if not keys:
            raise UsageError(
                f"This context has no {'demo ' * demo}conversation {name!r}.",
                "See `opsagent history conversations`. One of the demo needs --demo.",
            )
        history.forget(keys)
        stderr.say(f"Forgot the conversation {keys[0].name}.")


def _elsewhere(all_contexts: bool) -> str:
    return "" if all_contexts else " --all-contexts looks in every context."


def _confirm(deed: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(f"{deed}? There is no terminal to ask on.", "Add --yes.")
    print(f"{deed} for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("Nothing was deleted.")
