"""`opsagent investigate`. The work is imported only once the flags have been read."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from opsagent.cli.exits import exiting_cleanly
from opsagent.cli.flags import taking_flags
from opsagent.cli.options import option
from opsagent.cli.reporting import ReportFlags, carry_out
from opsagent.errors import UsageError

EXAMPLES = """\b
Examples:
  opsagent investigate "why was order-service slow last night at 22:00?" --demo
  opsagent investigate "is checkout ok?" --service checkout --since deploy --fail-on not-healthy
  opsagent investigate --alert webhook.json

\b
Exit codes: 0 report made, 1 --fail-on matched, 2 wrong usage or out of scope,
3 nothing to judge from, 4 report or recording not written or not published,
70 internal fault, 130 interrupted.
"""
_UNDATED = 'An alert gives no "startsAt", so it is taken to begin now. For another time, give --at.'


@dataclass(kw_only=True)
class InvestigateFlags(ReportFlags):
    alert: Annotated[
        Path | None,
        option("--alert", "FILE", "An Alertmanager or Grafana webhook body; - is stdin."),
    ] = None
    record: Annotated[
        Path | None,
        option("--record", "DIR", "Save what the sources answer, for --from to replay."),
    ] = None


@taking_flags
def investigate(
    question: Annotated[
        str | None,
        Argument(
            metavar="QUESTION",
            help="In English or Chinese. Not needed with --alert.",
            show_default=False,
        ),
    ] = None,
    *,
    flags: InvestigateFlags,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.investigation import prepare
        from opsagent.cli.desk import load_runtime
        from opsagent.render.progress import showing_reading

        if question is None and flags.alert is None:
            raise UsageError(
                "There is no question and no alert.",
                'Ask one, such as "why is checkout slow?", or give --alert FILE.',
            )
        if flags.record and flags.dry_run:
            raise UsageError(
                "--dry-run runs no task, so --record would have nothing to save.",
                "Give one of the two.",
            )
        showing = partial(showing_reading, sys.stderr)
        with load_runtime(flags.for_one_run(), stderr) as desk:
            if flags.alert is None:
                ready = prepare(desk, question or "", flags.times(), flags.record, showing)
            else:
                from opsagent.app.investigation import prepare_for_alerts, read_alerts
                from opsagent.timeparse.parse import without_times

                group, times = read_alerts(desk, flags.alert), flags.times()
                timed = flags.at or flags.since or flags.start or flags.end
                if not (group.dated or timed or (question and without_times(question) != question)):
                    stderr.say(_UNDATED)
                ready = prepare_for_alerts(desk, group, question, times, flags.record, showing)
        raise typer.Exit(carry_out(ready, flags, stderr))
