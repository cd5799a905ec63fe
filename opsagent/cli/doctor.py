"""`opsagent doctor`. The work is imported only once the flags have been read."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import typer

from opsagent.cli import options
from opsagent.cli.exits import Exit, exiting_cleanly
from opsagent.cli.options import PlainFormat
from opsagent.cli.printing import print_out
from opsagent.errors import UsageError

if TYPE_CHECKING:
    from opsagent.domain.checks import Checkup

DOCTOR_EXAMPLES = """\b
Examples:
  opsagent doctor --prometheus http://localhost:9090 --loki http://localhost:3100
  opsagent doctor --context prod --no-model --format json

\b
Exit codes: 0 no fault, 1 a fault, 2 wrong usage or settings, 3 no source has data,
4 output not written, 70 internal fault, 130 interrupted.
"""


def doctor(
    prometheus: options.PrometheusFlag = None,
    loki: options.LokiFlag = None,
    alertmanager: options.AlertmanagerFlag = None,
    context: options.ContextFlag = None,
    namespaces: options.NamespaceFlag = None,
    labels: options.LabelFlag = None,
    at: options.AtFlag = None,
    since: options.SinceFlag = None,
    start: options.StartFlag = None,
    end: options.EndFlag = None,
    tz: options.TzFlag = None,
    now: options.NowFlag = None,
    model: options.ModelFlag = None,
    no_model: options.NoModelFlag = False,
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL,
    timeout: options.TimeoutFlag = None,
    plugins: options.PluginFlag = None,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.inspection import check_up
        from opsagent.app.runtime import RunOptions
        from opsagent.cli.desk import load_runtime
        from opsagent.doctor.checks import unusable_settings
        from opsagent.masking import Masker
        from opsagent.render.progress import showing_wait
        from opsagent.timeparse.parse import TimeFlags
        from opsagent.timeparse.zones import read_zone

        choices = RunOptions(
            prometheus=prometheus,
            loki=loki,
            alertmanager=alertmanager,
            context=context,
            namespaces=namespaces or (),
            labels=labels or (),
            tz=tz,
            now=now,
            model="" if no_model else model,
            timeout=timeout,
            plugins=plugins or (),
        )
        stderr.mask = Masker()
        with ExitStack() as stack:
            try:
                desk = stack.enter_context(load_runtime(choices, stderr))
                zone = read_zone(desk.settings.timezone or None)
            except UsageError as error:
                checkup = unusable_settings(error, stderr.mask)
            else:
                with showing_wait("Checking", sys.stderr):
                    checkup = check_up(desk, TimeFlags(at, since, start, end), zone)
        print_out(_rendered(checkup, output_format))
        raise typer.Exit(_exit_code(checkup))


def _rendered(checkup: "Checkup", chosen: PlainFormat) -> str:
    if chosen is PlainFormat.JSON:
        from opsagent.render.tables import checkup_json

        return checkup_json(checkup)
    from opsagent.render.tables import checkup_text

    return checkup_text(checkup, sys.stdout)


def _exit_code(checkup: "Checkup") -> Exit:
    from opsagent.domain.checks import Status, Subject

    faults = checkup.having(Status.FAULT)
    if any(fault.subject is Subject.SETTINGS for fault in faults):
        return Exit.USAGE
    if not checkup.has_data:
        return Exit.NOTHING_TO_JUDGE
    return Exit.FAULT if faults else Exit.OK
