"""`opsagent publish`, and the --publish flag."""

import json
import shlex
import shutil
from collections.abc import Sequence
from textwrap import fill
from typing import Annotated

from typer import Option

from opsagent.app.history import History
from opsagent.app.options import RunOptions
from opsagent.app.publishing import (
    check_destinations,
    destination_of,
    is_published,
    only_destination,
    publication_of,
    publish_report,
)
from opsagent.app.runtime import Runtime
from opsagent.cli.console import Stderr, can_prompt, confirm, exiting_cleanly
from opsagent.cli.history import Id, saved_report
from opsagent.cli.options import Format, PublishTo, YesFlag, option, with_flags
from opsagent.cli.output import load_runtime, write_text
from opsagent.domain.report import Report
from opsagent.errors import UsageError
from opsagent.publish.base import DeliveryUnknownError, PublishError
from opsagent.publish.document import as_plain_text, shorter_versions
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

_SENT_AS = {
    "slack": "as a message",
    "jira": "as a ticket",
    "webhook": "as JSON, with all the evidence, log examples and queries",
}


@with_flags("context")
def publish(
    id_: Id,
    wanted: Annotated[
        list[PublishTo] | None,
        option("--to", "WHERE", "slack, jira or webhook. Repeatable. Needed if several are set."),
    ] = None,
    yes: YesFlag = False,
    again: Annotated[
        bool, Option("--again", help="Send it even if that makes a second message or ticket.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the JSON that would be sent, and send nothing.")
    ] = False,
    *,
    options: RunOptions,
) -> None:
    with exiting_cleanly() as stderr:
        with load_runtime(options, stderr) as runtime:
            entry, written = History(runtime).get(id_)
        if options.context is None and entry.context not in ("", runtime.settings.context):
            with load_runtime(RunOptions(context=entry.context), stderr) as of_its_context:
                runtime = of_its_context
        report = saved_report(entry.id, written)
        names = [name.value for name in wanted] if wanted else [only_destination(runtime)]
        check_can_publish(runtime, names, yes or dry_run)
        if not dry_run:
            confirm_and_publish(runtime, report, names, yes, stderr, again)
            return
        for name in dict.fromkeys(names):
            destination = destination_of(runtime, name)
            stderr.say(f"Would send to {destination.where}:")
            payload = destination.payload(publication_of(runtime, report))
            write_text(
                json.dumps(payload, indent=2, ensure_ascii=False, default=str) + "\n", Format.JSON
            )


def check_can_publish(runtime: Runtime, wanted: Sequence[str], yes: bool) -> None:
    """Check the destinations' settings. Call it first, so that nobody waits for a failure."""
    check_destinations(runtime, wanted)
    if not (yes or can_prompt()):
        raise UsageError("There is no terminal on which to ask before publishing.", "Add --yes.")


def confirm_and_publish(
    runtime: Runtime,
    report: Report,
    wanted: Sequence[str],
    yes: bool,
    stderr: Stderr,
    again: bool = False,
) -> None:
    """Ask unless `yes`, and publish. A failure is raised after every destination was tried."""
    names = list(dict.fromkeys(map(str, wanted)))
    new = [name for name in names if again or not is_published(runtime, report, name)]
    if new and not (yes or _preview_and_confirm(runtime, report, new, stderr)):
        stderr.say("Nothing was published.")
        return
    failed: dict[str, PublishError] = {}
    for name in names:
        try:
            stderr.say(publish_report(runtime, report, name, again=again))
        except PublishError as error:
            stderr.say(f"{error.problem}\n{error.fix}".rstrip())
            failed[name] = error
    if len(new) < len(names) and report.id:
        stderr.say("To send it once more, give `opsagent publish` the flag --again.")
    if failed:
        raise PublishError(
            f"Publishing to {listed([*failed])} failed.", _retry_advice(runtime, report, failed)
        )


def _preview_and_confirm(
    runtime: Runtime, report: Report, names: list[str], stderr: Stderr
) -> bool:
    document = next(shorter_versions(publication_of(runtime, report).document))
    width = shutil.get_terminal_size().columns
    lines = (
        fill(line, width, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False)
        for line in stderr.mask(as_plain_text(document)).splitlines()
    )
    stderr.say("\n".join(["\nThis report:", *lines, "will go to:"]))
    for name in names:
        stderr.say(f"  {destination_of(runtime, name).where}, {_SENT_AS[name]}")
    return confirm("Publish?")


def _retry_advice(runtime: Runtime, report: Report, failed: dict[str, PublishError]) -> str:
    """Say how to retry without publishing twice."""
    unsure = [name for name, error in failed.items() if isinstance(error, DeliveryUnknownError)]
    safe = [name for name in failed if name not in unsure]
    if not report.id:
        flags = " ".join(f"--publish {name}" for name in safe)
        advice = [f"To retry, run the command again with only {flags}."] if safe else []
        advice += [
            f"If it is missing in {name}, paste it from --format markdown." for name in unsure
        ]
        return " ".join(["The report was written, but is not in the history.", *advice])
    context = (
        f" --context {shlex.quote(runtime.settings.context)}" if runtime.settings.context else ""
    )

    def command(names: list[str]) -> str:
        return f"opsagent publish {report.id}{''.join(f' --to {name}' for name in names)}{context}"

    advice = [f"To retry: {command(safe)}"] if safe else []
    advice += [f"If it is missing: {command(unsure)} --again"] if unsure else []
    return "\n".join(["The report is kept.", *advice])
