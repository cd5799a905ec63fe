"""`opsagent alerts`. The work is imported only once the flags have been read."""

import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from opsagent.cli.console import Exit, Stderr, exiting_cleanly, screen_width
from opsagent.cli.investigate import ReportFlags, carry_out
from opsagent.cli.options import AlertmanagerFlag, Format, taking_flags
from opsagent.errors import OutOfTimeError, SourceError, UsageError

if TYPE_CHECKING:
    from opsagent.app.runtime import Runtime
    from opsagent.domain.evidence import Firing

EXAMPLES = """\b
Examples:
  opsagent alerts --demo
  opsagent alerts HighLatency --demo
  opsagent alerts --alertmanager http://localhost:9093 --namespace shop --format json

\b
Exit codes: those of investigate; 3 also where Alertmanager gave no list.
"""
_ONLY_FOR_REPORTS = ("at", "since", "start", "end", "fail_on", "publish", "review", "dry_run")


@taking_flags
def alerts(
    alert: Annotated[
        str | None,
        Argument(metavar="ALERT", help="The name or id of one to investigate.", show_default=False),
    ] = None,
    alertmanager: AlertmanagerFlag = None,
    *,
    flags: ReportFlags,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.cli.output import load_runtime

        _check(alert, alertmanager, flags)
        choices = replace(flags.for_one_run(), alertmanager=alertmanager)
        with load_runtime(choices, stderr) as desk:
            found = _firing(desk, stderr)
            if alert is not None:
                from opsagent.app.inspection import picked
                from opsagent.app.investigation import prepare_for_alerts
                from opsagent.render.progress import showing_reading

                group = picked(desk, found.alerts, alert)
                showing = partial(showing_reading, sys.stderr)
                ready = prepare_for_alerts(desk, group, None, flags.times(), None, showing)
        if alert is not None:
            raise typer.Exit(carry_out(ready, flags, stderr))
        _show(desk, found, flags, stderr)


def _check(alert: str | None, alertmanager: str | None, flags: ReportFlags) -> None:
    if alert and "://" in alert:
        raise UsageError("An address needs --alertmanager before it.")
    if alertmanager and (flags.demo or flags.scenario):
        raise UsageError("--demo has alerts of its own.", "Leave out --demo or --alertmanager.")
    given = [f"--{name.replace('_', '-')}" for name in _ONLY_FOR_REPORTS if getattr(flags, name)]
    if flags.output_format not in (Format.TERMINAL, Format.JSON):
        by_ending = f"--output as {flags.output_format}"
        given.append(f"--format {flags.named_format}" if flags.named_format else by_ending)
    if given and alert is None:
        raise UsageError(
            f"{given[0]} is for an investigation, not for the list.",
            "Leave it out, or name an alert: opsagent alerts NAME.",
        )


def _firing(desk: "Runtime", stderr: Stderr) -> "Firing":
    from opsagent.app.inspection import firing
    from opsagent.render.progress import showing_wait

    try:
        with showing_wait("Listing", sys.stderr):
            return firing(desk)
    except (SourceError, OutOfTimeError) as error:
        whose = "Alertmanager did not answer. " if isinstance(error, OutOfTimeError) else ""
        stderr.say(f"Error: {whose}{error.problem}\n{error.fix}".rstrip())
        raise typer.Exit(Exit.NOTHING_TO_JUDGE) from None


def _show(desk: "Runtime", found: "Firing", flags: ReportFlags, stderr: Stderr) -> None:
    from opsagent.app.inspection import about_services
    from opsagent.cli.output import deliver
    from opsagent.render.tables import alerts_json, alerts_text

    listed, as_json = about_services(desk, found.alerts), flags.output_format is Format.JSON
    width = None if as_json or flags.output else screen_width()
    text = alerts_json(listed, found.zone) if as_json else alerts_text(listed, found.at, width)
    deliver(text, flags.output_format, flags.output)
    if found.remark:
        stderr.say(found.remark)
    if not listed:
        stderr.say(found.if_empty)
    elif width:
        stderr.say(f"To investigate one, add its name or id, such as {listed[0].id}.")
