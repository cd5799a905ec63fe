"""`opsagent services`. The work is imported only once the flags have been read."""

import sys
from typing import TYPE_CHECKING

import typer

from opsagent.cli import options
from opsagent.cli.checks import check_narrowing, check_one_place
from opsagent.cli.exits import Exit, Stderr, exiting_cleanly
from opsagent.cli.options import PlainFormat
from opsagent.cli.printing import print_out

if TYPE_CHECKING:
    from opsagent.domain.checkup import Listing

EXAMPLES = """\b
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
) -> None:
    """List the services that have data, and the signals of each."""
    with exiting_cleanly() as stderr:
        from opsagent import app
        from opsagent.cli.clock import read_clock
        from opsagent.doctor.listing import listing_of
        from opsagent.doctor.survey import local_probes, server_probes, take_survey
        from opsagent.doctor.window import scope_for
        from opsagent.render.reading import showing_reading
        from opsagent.render.waiting import showing_wait
        from opsagent.settings import load_settings
        from opsagent.supervisor.when import TimeFlags

        narrowed = bool(namespaces or labels)
        check_one_place(demo, paths or (), bool(prometheus or loki))
        settings = load_settings(options.as_settings(prometheus, loki, timeout, tz, ""), context)
        stderr.mask = mask = app.build_masker(settings)
        recorded, replayed = app.recorded_sources(paths or (), mask) or (None, None)
        if demo or paths:
            check_narrowing([*map(mask, namespaces or ())], [*map(mask, labels or ())], replayed)
        present, zone = read_clock(now, tz, settings.timezone, replayed)
        times, extent = TimeFlags(at, since, start, end), None
        if recorded and replayed:
            probes, held = local_probes(recorded, mask), replayed.scope
            extent = held.window if times == TimeFlags() else held.with_baseline
        elif demo:
            probes = local_probes(app.demo_sources(present, zone), mask)
        elif paths:
            with showing_reading(sys.stderr) as progress:
                files = app.file_sources(paths, zone, (), progress, present if now else None)
            probes, extent = local_probes(files, mask), files.extent
        else:
            live = app.live_servers(settings, mask, namespaces or (), labels or ())
            probes = server_probes(live, mask)
        scope = scope_for(times, present, zone, extent)
        with showing_wait("Listing", sys.stderr):
            survey = take_survey(probes, scope, settings.timeout)
        listing = listing_of(survey, mask, namespaces or (), narrowed)
        _show(listing, output_format, stderr)
        raise typer.Exit(Exit.OK if listing.services else Exit.NOTHING_TO_JUDGE)


def _show(listing: "Listing", chosen: PlainFormat, stderr: Stderr) -> None:
    from opsagent.domain.units import counted
    from opsagent.render.checkup_json import listing_json
    from opsagent.render.listing import listing_text

    on_screen = chosen is PlainFormat.TERMINAL and sys.stdout.isatty()
    as_json = chosen is PlainFormat.JSON
    print_out(listing_json(listing) if as_json else listing_text(listing, heading=on_screen))
    if on_screen or not listing.services:
        total = counted(len(listing.services), "service")
        stderr.say(f"{total}. Looked at {listing.scope.describe()}.")
    for problem in listing.problems:
        stderr.say(f"{problem.text} {problem.fix}".rstrip())
