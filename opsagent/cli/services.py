"""`opsagent services`. The work is imported only once the flags have been read."""

import sys
from functools import partial
from typing import TYPE_CHECKING

import typer

from opsagent.cli import options
from opsagent.cli.exits import Exit, Stderr, exiting_cleanly
from opsagent.cli.options import PlainFormat
from opsagent.cli.printing import print_out

if TYPE_CHECKING:
    from opsagent.domain.checks import Listing

SERVICES_EXAMPLES = """\b
Examples:
  opsagent services --demo
  opsagent services --namespace shop | grep -v logs

\b
Exit codes: 0 listed, 2 wrong usage or settings, 3 no source has data,
4 output not written, 70 internal fault, 130 interrupted.
"""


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
        from opsagent.cli.desk import load_runtime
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
