"""`opsagent doctor`, `opsagent services` and `opsagent agents`."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import typer

from opsagent.cli import options
from opsagent.cli.console import Exit, Stderr, exiting_cleanly, print_out
from opsagent.cli.options import PlainFormat
from opsagent.errors import UsageError

if TYPE_CHECKING:
    from opsagent.domain.checks import Checkup, Listing

DOCTOR_EXAMPLES = """\b
Examples:
  opsagent doctor --prometheus http://localhost:9090 --loki http://localhost:3100
  opsagent doctor --context prod --no-model --format json

\b
Exit codes: 0 no fault, 1 a fault, 2 wrong usage or settings, 3 no source has data,
4 output not written, 70 internal fault, 130 interrupted.
"""

SERVICES_EXAMPLES = """\b
Examples:
  opsagent services --demo
  opsagent services --namespace shop | grep -v logs

\b
Exit codes: 0 listed, 2 wrong usage or settings, 3 no source has data,
4 output not written, 70 internal fault, 130 interrupted.
"""

AGENTS_EXAMPLES = """\b
Examples:
  opsagent agents
  opsagent agents --demo --plugin my_agent.py

\b
Exit codes: 0 listed, 2 wrong usage or settings, 4 output not written,
70 internal fault, 130 interrupted.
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
        from opsagent.cli.output import load_runtime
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


def services(
    prometheus: options.PrometheusFlag = None,
    loki: options.LokiFlag = None,
    context: options.ContextFlag = None,
    paths: options.FromFlag = None,
    demo: options.DemoFlag = False,
    namespaces: options.NamespaceFlag = None,
    labels: options.LabelFlag = None,
    at: options.AtFlag = None,
    since: options.SinceFlag = None,
    start: options.StartFlag = None,
    end: options.EndFlag = None,
    tz: options.TzFlag = None,
    now: options.NowFlag = None,
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL,
    timeout: options.TimeoutFlag = None,
    plugins: options.PluginFlag = None,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.inspection import list_services
        from opsagent.app.runtime import RunOptions
        from opsagent.cli.output import load_runtime
        from opsagent.render.progress import showing_reading, showing_wait
        from opsagent.timeparse.parse import TimeFlags

        choices = RunOptions(
            prometheus=prometheus,
            loki=loki,
            context=context,
            paths=paths or (),
            demo=demo,
            namespaces=namespaces or (),
            labels=labels or (),
            tz=tz,
            now=now,
            model="",
            timeout=timeout,
            plugins=plugins or (),
        )
        with load_runtime(choices, stderr) as desk:
            opened = desk.open_some(partial(showing_reading, sys.stderr))
            with showing_wait("Listing", sys.stderr):
                listing = list_services(desk, opened, TimeFlags(at, since, start, end))
        _show(listing, output_format, stderr)
        raise typer.Exit(Exit.OK if listing.services else Exit.NOTHING_TO_JUDGE)


def _show(listing: "Listing", chosen: PlainFormat, stderr: Stderr) -> None:
    from opsagent.render.tables import listing_json, listing_text
    from opsagent.util.units import counted

    on_screen = chosen is PlainFormat.TERMINAL and sys.stdout.isatty()
    as_json = chosen is PlainFormat.JSON
    print_out(listing_json(listing) if as_json else listing_text(listing, heading=on_screen))
    if on_screen or not listing.services:
        total = counted(len(listing.services), "service")
        stderr.say(f"{total}. Looked at {listing.scope.describe()}.")
    for problem in listing.problems:
        stderr.say(f"{problem.text} {problem.fix}".rstrip())


def agents(
    prometheus: options.PrometheusFlag = None,
    loki: options.LokiFlag = None,
    context: options.ContextFlag = None,
    paths: options.FromFlag = None,
    demo: options.DemoFlag = False,
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL,
    timeout: options.TimeoutFlag = None,
    plugins: options.PluginFlag = None,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.runtime import RunOptions
        from opsagent.cli.output import load_runtime
        from opsagent.doctor.checks import listed_agents
        from opsagent.doctor.probe import scope_for
        from opsagent.render.progress import showing_reading
        from opsagent.render.tables import agents_json, agents_text
        from opsagent.timeparse.parse import TimeFlags

        choices = RunOptions(
            prometheus=prometheus,
            loki=loki,
            context=context,
            paths=paths or (),
            demo=demo,
            model="",
            timeout=timeout,
            plugins=plugins or (),
        )
        with load_runtime(choices, stderr) as desk:
            opened = desk.open(partial(showing_reading, sys.stderr))
            scope = scope_for(TimeFlags(), opened.now, opened.zone)
            found = list(listed_agents(desk.roster, desk.registry(opened), scope, desk.mask))
        as_json = output_format is PlainFormat.JSON
        print_out(agents_json(found) if as_json else agents_text(found, sys.stdout))
