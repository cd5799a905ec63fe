"""`opsagent doctor`, `opsagent services` and `opsagent agents`.

The work is imported only once the flags have been read.
"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import typer

from opsagent.app.options import RunOptions
from opsagent.cli.console import Exit, Stderr, exiting_cleanly, print_out
from opsagent.cli.options import PlainFormat, PlainFormatFlag, with_flags
from opsagent.errors import UsageError
from opsagent.util.units import counted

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


@with_flags("sources", "window", "alertmanager")
def doctor(options: RunOptions, output_format: PlainFormatFlag = PlainFormat.TERMINAL) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.domain.checks import Status, Subject
        from opsagent.render.tables import checkup_json, checkup_text

        checkup, as_json = _check(options, stderr), output_format is PlainFormat.JSON
        print_out(checkup_json(checkup) if as_json else checkup_text(checkup, sys.stdout))
        faults = checkup.having(Status.FAULT)
        if any(fault.subject is Subject.SETTINGS for fault in faults):
            raise typer.Exit(Exit.USAGE)
        if not checkup.has_data:
            raise typer.Exit(Exit.NOTHING_TO_JUDGE)
        raise typer.Exit(Exit.FAULT if faults else Exit.OK)


def _check(options: RunOptions, stderr: Stderr) -> "Checkup":
    """Run the checks. Settings that cannot be used are a finding here, not an error."""
    from opsagent.app.inspection import check_setup
    from opsagent.cli.output import load_runtime
    from opsagent.doctor.checks import unusable_settings
    from opsagent.masking import Masker
    from opsagent.render.progress import showing_wait
    from opsagent.timeparse.parse import read_now

    stderr.mask = Masker()
    read_now(options.now, ZoneInfo("UTC"))  # a wrong flag is an error, and no fault of the settings
    with ExitStack() as stack:
        try:
            runtime = stack.enter_context(load_runtime(options, stderr))
            # A server's catalogue and certificates are read only when it is opened.
            opened = None if options.demo or options.paths else runtime.open_sources()
        except UsageError as error:
            return unusable_settings(error, stderr.mask)
        opened = opened or runtime.open_sources()
        with showing_wait("Checking", sys.stderr):
            return check_setup(runtime, opened)


@with_flags("sources", "window")
def services(options: RunOptions, output_format: PlainFormatFlag = PlainFormat.TERMINAL) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.inspection import list_services
        from opsagent.cli.output import load_runtime
        from opsagent.render.progress import showing_wait
        from opsagent.render.tables import listing_json, listing_text

        with load_runtime(replace(options, no_model=True), stderr) as runtime:
            opened = runtime.require_sources()
            with showing_wait("Listing", sys.stderr):
                listing = list_services(runtime, opened)
        as_json = output_format is PlainFormat.JSON
        on_screen = not as_json and sys.stdout.isatty()
        print_out(listing_json(listing) if as_json else listing_text(listing, heading=on_screen))
        if on_screen or not listing.services:
            total = counted(len(listing.services), "service")
            stderr.say(f"{total}. Looked at {listing.scope.describe()}.")
        for problem in listing.problems:
            stderr.say(f"{problem.text} {problem.fix}".rstrip())
        raise typer.Exit(Exit.OK if listing.services else Exit.NOTHING_TO_JUDGE)


@with_flags("sources")
def agents(options: RunOptions, output_format: PlainFormatFlag = PlainFormat.TERMINAL) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.inspection import list_agents
        from opsagent.cli.output import load_runtime
        from opsagent.render.tables import agents_json, agents_text

        with load_runtime(replace(options, no_model=True), stderr) as runtime:
            listed = list_agents(runtime)
        as_json = output_format is PlainFormat.JSON
        print_out(agents_json(listed) if as_json else agents_text(listed, sys.stdout))
