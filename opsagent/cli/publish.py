"""`opsagent publish`. The work is imported only once the flags have been read."""

from typing import Annotated

from typer import Option

from opsagent.cli import options
from opsagent.cli.exits import exiting_cleanly
from opsagent.cli.history.investigations import Id
from opsagent.cli.options import Format, PublishTo, option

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
        from opsagent.cli.desk import load_runtime
        from opsagent.cli.history.opening import saved_report
        from opsagent.cli.output import deliver
        from opsagent.cli.publishing import check_can_publish, publish_asking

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
