"""`opsagent publish`, and the --publish flag."""

import shlex
import shutil
from collections.abc import Sequence
from textwrap import fill
from typing import Annotated

from typer import Option

from opsagent.app.publishing import (
    check_destinations,
    destination_of,
    has_arrived,
    parcel_of,
    publish_report,
)
from opsagent.app.runtime import Runtime
from opsagent.cli import options
from opsagent.cli.console import Stderr, agrees, exiting_cleanly, someone_is_there
from opsagent.cli.history import Id
from opsagent.cli.options import Format, PublishTo, option
from opsagent.domain.report import Report
from opsagent.errors import UsageError
from opsagent.publish.base import DeliveryUnknownError, PublishError
from opsagent.publish.document import as_plain_text, ever_shorter
from opsagent.util.units import listed

EXAMPLES = """\b
Examples:
  opsagent publish INC-20260918-01 --to slack --to jira
  opsagent publish INC-20260918-01 --to webhook --dry-run

\b
It uses the context in which the report was made, unless --context names another.

\b
Exit codes: 0 published or declined, 2 wrong usage or no such id, 4 not published,
70 internal fault, 130 interrupted.
"""

_WHAT = {
    "slack": "as a message",
    "jira": "as a ticket",
    "webhook": "as JSON, with all the evidence, log examples and queries",
}


def publish(
    id_: Id,
    wanted: Annotated[
        list[PublishTo] | None,
        option("--to", "WHERE", "slack, jira or webhook. Repeatable. Needed if several are set."),
    ] = None,
    context: options.ContextFlag = None,
    yes: options.YesFlag = False,
    again: Annotated[
        bool, Option("--again", help="Send it even if that makes a second message or ticket.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the JSON that would be sent, and send nothing.")
    ] = False,
) -> None:
    with exiting_cleanly() as stderr:
        import json

        from opsagent.app.history import History
        from opsagent.app.publishing import destination_of, only_destination, parcel_of
        from opsagent.app.runtime import RunOptions
        from opsagent.cli.history import saved_report
        from opsagent.cli.output import deliver, load_runtime

        with load_runtime(RunOptions(context=context), stderr) as desk:
            entry, written = History(desk).opened(id_)
        if context is None and entry.context not in ("", desk.settings.context):
            with load_runtime(RunOptions(context=entry.context), stderr) as its_own:
                desk = its_own
        report = saved_report(entry.id, written)
        names = [one.value for one in wanted] if wanted else [only_destination(desk)]
        check_can_publish(desk, names, yes or dry_run)
        if not dry_run:
            publish_asking(desk, report, names, yes, stderr, again)
            return
        for name in dict.fromkeys(names):
            place = destination_of(desk, name)
            stderr.say(f"Would send to {place.where}:")
            payload = place.payload(parcel_of(report))
            deliver(
                json.dumps(payload, indent=2, ensure_ascii=False, default=str) + "\n", Format.JSON
            )


def check_can_publish(desk: Runtime, wanted: Sequence[str], yes: bool) -> None:
    """Before the investigation, so that a missing setting costs no wait."""
    check_destinations(desk, wanted)
    if not (yes or someone_is_there()):
        raise UsageError("There is no terminal on which to ask before publishing.", "Add --yes.")


def publish_asking(
    desk: Runtime,
    report: Report,
    wanted: Sequence[str],
    yes: bool,
    stderr: Stderr,
    again: bool = False,
) -> None:
    """Raises `PublishError` once every destination has had its turn."""
    names = list(dict.fromkeys(map(str, wanted)))
    new = [name for name in names if again or not has_arrived(desk, report, name)]
    if new and not (yes or _agreed(desk, report, new, stderr)):
        stderr.say("Nothing was published.")
        return
    failed: dict[str, PublishError] = {}
    for name in names:
        try:
            stderr.say(publish_report(desk, report, name, again=again))
        except PublishError as error:
            stderr.say(f"{error.problem}\n{error.fix}".rstrip())
            failed[name] = error
    if len(new) < len(names) and report.id:
        stderr.say("To send it once more, give `opsagent publish` the flag --again.")
    if failed:
        raise PublishError(
            f"Publishing to {listed([*failed])} failed.", _retry(desk, report, failed)
        )


def _agreed(desk: Runtime, report: Report, names: list[str], stderr: Stderr) -> bool:
    document = next(ever_shorter(parcel_of(report).document))
    width = shutil.get_terminal_size().columns
    lines = (
        fill(line, width, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False)
        for line in stderr.mask(as_plain_text(document)).splitlines()
    )
    stderr.say("\n".join(["\nThis report:", *lines, "will go to:"]))
    for name in names:
        stderr.say(f"  {destination_of(desk, name).where}, {_WHAT[name]}")
    return agrees("Publish?")


def _retry(desk: Runtime, report: Report, failed: dict[str, PublishError]) -> str:
    unsure = [name for name, error in failed.items() if isinstance(error, DeliveryUnknownError)]
    safe = [name for name in failed if name not in unsure]
    if not report.id:
        flags = " ".join(f"--publish {name}" for name in safe)
        advice = [f"To retry, run the command again with only {flags}."] if safe else []
        advice += [
            f"If it is missing in {name}, paste it from --format markdown." for name in unsure
        ]
        return " ".join(["The report was written, but is not in the history.", *advice])
    context = f" --context {shlex.quote(desk.settings.context)}" if desk.settings.context else ""

    def command(names: list[str]) -> str:
        return f"opsagent publish {report.id}{''.join(f' --to {name}' for name in names)}{context}"

    advice = [f"To retry: {command(safe)}"] if safe else []
    advice += [f"If it is missing: {command(unsure)} --again"] if unsure else []
    return "\n".join(["The report is kept.", *advice])
