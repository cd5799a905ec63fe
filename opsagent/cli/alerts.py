"""`opsagent alerts`. The work is imported only once the flags have been read."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from opsagent.app.options import RunOptions
from opsagent.cli.console import Exit, Stderr, exiting_cleanly, screen_width
from opsagent.cli.investigate import ReportFlags, run_and_report
from opsagent.cli.options import Format, with_flags
from opsagent.errors import OutOfTimeError, SourceError, UsageError

if TYPE_CHECKING:
    from opsagent.app.runtime import Runtime
    from opsagent.domain.evidence import FiringAlerts

EXAMPLES = """\b
Examples:
  opsagent alerts --demo
  opsagent alerts HighLatency --demo
  opsagent alerts --alertmanager http://localhost:9093 --namespace shop --format json

\b
Exit codes: those of investigate; 3 also where Alertmanager gave no list.
"""
# The list of alerts has no use for these.
_WINDOW_FLAGS = ("at", "since", "start", "end")
_REPORT_FLAGS = ("fail_on", "publish", "review", "dry_run")


@with_flags("sources", "window", "services", "alertmanager")
def alerts(
    alert: Annotated[
        str | None,
        Argument(metavar="ALERT", help="The name or id of one to investigate.", show_default=False),
    ] = None,
    *,
    options: RunOptions,
    flags: ReportFlags,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.inspection import pick_alerts
        from opsagent.cli.output import load_runtime

        _check(alert, options, flags)
        flags.check()
        with load_runtime(replace(options, save=not flags.no_save), stderr) as runtime:
            firing = _firing(runtime, stderr)
        if alert is not None:
            group = pick_alerts(runtime, firing.alerts, alert)
            raise typer.Exit(run_and_report(runtime, "", group, flags, stderr))
        _show(runtime, firing, flags, stderr)


def _check(alert: str | None, options: RunOptions, flags: ReportFlags) -> None:
    if alert and "://" in alert:
        raise UsageError("An address needs --alertmanager before it.")
    if options.alertmanager and options.demo:
        raise UsageError("--demo has alerts of its own.", "Leave out --demo or --alertmanager.")
    names = [name for name in _WINDOW_FLAGS if getattr(options, name)]
    names += [name for name in _REPORT_FLAGS if getattr(flags, name)]
    given = [f"--{name.replace('_', '-')}" for name in names]
    if flags.output_format not in (Format.TERMINAL, Format.JSON):
        by_ending = f"--output as {flags.output_format}"
        given.append(f"--format {flags.named_format}" if flags.named_format else by_ending)
    if given and alert is None:
        raise UsageError(
            f"{given[0]} is for an investigation, not for the list.",
            "Leave it out, or name an alert: opsagent alerts NAME.",
        )


def _firing(runtime: "Runtime", stderr: Stderr) -> "FiringAlerts":
    from opsagent.app.inspection import firing_alerts
    from opsagent.render.progress import showing_wait

    try:
        with showing_wait("Listing", sys.stderr):
            return firing_alerts(runtime)
    except (SourceError, OutOfTimeError) as error:
        whose = "Alertmanager did not answer. " if isinstance(error, OutOfTimeError) else ""
        stderr.say(f"Error: {whose}{error.problem}\n{error.fix}".rstrip())
        raise typer.Exit(Exit.NOTHING_TO_JUDGE) from None


def _show(runtime: "Runtime", firing: "FiringAlerts", flags: ReportFlags, stderr: Stderr) -> None:
    from opsagent.app.inspection import alerts_on_services
    from opsagent.cli.output import write_text
    from opsagent.render.tables import alerts_json, alerts_text

    listed, as_json = alerts_on_services(runtime, firing.alerts), flags.output_format is Format.JSON
    width = None if as_json or flags.output else screen_width()
    text = alerts_json(listed, firing.zone) if as_json else alerts_text(listed, firing.at, width)
    write_text(text, flags.output_format, flags.output)
    if firing.simulation_note:
        stderr.say(firing.simulation_note)
    if not listed:
        stderr.say(firing.empty_message)
    elif width:
        stderr.say(f"To investigate one, add its name or id, such as {listed[0].id}.")
