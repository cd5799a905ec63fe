"""The `history` commands for saved investigations."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opsagent.cli import options
from opsagent.cli.history.opening import AllContexts, elsewhere, opened, saved_report
from opsagent.cli.keyboard import agrees, someone_is_there
from opsagent.cli.options import Format, PlainFormat, option
from opsagent.cli.printing import screen_width
from opsagent.errors import UsageError
from opsagent.util.units import counted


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
