"""`opsagent investigate`. The work is imported only once the flags have been read."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from opsagent.cli import options
from opsagent.cli.checks import check_narrowing, check_one_place
from opsagent.cli.exits import Exit, Stderr, exiting_cleanly
from opsagent.cli.options import FailOn, Format, option
from opsagent.domain.errors import UsageError

if TYPE_CHECKING:
    from opsagent.domain.report import Report

EXAMPLES = """\b
Examples:
  opsagent investigate "why was order-service slow last night at 22:00?" --demo
  opsagent investigate "is checkout ok?" --service checkout --since 10m --fail-on incident

\b
Exit codes: 0 report made, 1 --fail-on matched, 2 wrong usage or out of scope,
3 nothing to judge from, 4 report or recording not written, 70 internal fault,
130 interrupted.
"""


def investigate(
    question: Annotated[str, Argument(metavar="QUESTION", help="In English or Chinese.")],
    prometheus: options.PrometheusFlag = None,
    loki: options.LokiFlag = None,
    context: options.ContextFlag = None,
    paths: options.FromFlag = None,
    record: Annotated[
        Path | None,
        option("--record", "DIR", "Save what the sources answer, for --from to replay."),
    ] = None,
    demo: options.DemoFlag = False,
    services: Annotated[
        list[str] | None,
        option("--service", "NAME", "Only harm to this service is an incident. Repeatable."),
    ] = None,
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
    output_format: Annotated[
        Format, option("--format", "FORMAT", "terminal (the default), json or markdown.")
    ] = Format.TERMINAL,
    output: Annotated[
        Path | None, option("--output", "FILE", "Write the report here, not to standard output.")
    ] = None,
    fail_on: Annotated[
        list[FailOn] | None,
        option(
            "--fail-on", "WHAT", "Exit with 1 on incident, inconclusive or degraded. Repeatable."
        ),
    ] = None,
    timeout: options.TimeoutFlag = None,
    audit: Annotated[
        Path | None, option("--audit", "FILE", "Append every step of the run, as JSON lines.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the scope and the plan, and run no task.")
    ] = False,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show all the evidence and its queries.")
    ] = False,
) -> None:
    """Answer a question about an incident: the cause, the evidence, and what to do."""
    with exiting_cleanly() as stderr:
        from opsagent import app
        from opsagent.cli.clock import read_clock
        from opsagent.cli.output import listening, saving, write
        from opsagent.domain.report import DryRun
        from opsagent.render.reading import showing_reading
        from opsagent.settings import load_settings
        from opsagent.supervisor.scope import Request
        from opsagent.supervisor.when import TimeFlags

        if not question.strip():
            raise UsageError("The question is empty.", 'Ask one, such as "why is checkout slow?".')
        check_one_place(demo, paths or (), bool(prometheus or loki))
        if record and dry_run:
            raise UsageError(
                "--dry-run runs no task, so --record would have nothing to save.",
                "Give one of the two.",
            )
        recorder = app.build_recorder(record) if record else None
        flags = options.as_settings(prometheus, loki, timeout, tz, "" if no_model else model)
        settings = load_settings(flags, context)
        stderr.mask = mask = app.build_masker(settings)
        recorded, replayed = app.recorded_sources(paths or (), mask) or (None, None)
        if demo or paths:
            check_narrowing([*map(mask, namespaces or ())], [*map(mask, labels or ())], replayed)
        present, zone = read_clock(now, tz, settings.timezone, replayed)
        times = TimeFlags(at, since, start, end)
        request = Request(
            question,
            present,
            zone,
            tuple(services or ()),
            times,
            tuple(namespaces or ()),
            tuple(labels or ()),
            replayed,
        )
        if recorded:
            sources = recorded
        elif demo:
            sources = app.demo_sources(request.now, zone)
        elif paths:
            with showing_reading(sys.stderr) as progress:
                stated = present if now else None
                sources = app.file_sources(paths, zone, request.services, progress, stated)
        else:
            sources = app.live_servers(settings, mask, request.namespaces, request.labels).sources
        supervisor = app.build_supervisor(settings, sources, mask, recorder, replayed)
        with listening(audit) as (listener, end_progress):
            run = supervisor.dry_run if dry_run else supervisor.investigate
            report = run(request, listener)
            end_progress()
            with saving(recorder):
                write(report, output_format, output, verbose)
        if isinstance(report, DryRun):
            raise typer.Exit(Exit.OK if report.tasks else Exit.USAGE)
        on_screen = output_format is Format.TERMINAL and not output and sys.stdout.isatty()
        if not on_screen:
            _warn(report, stderr)
        raise typer.Exit(_exit_code(report, fail_on or []))


def _warn(report: "Report", stderr: Stderr) -> None:
    """What went wrong must reach a person even when the report goes to a program."""
    if not (report.tasks and report.has_data):
        stderr.say(f"Error: {report.summary}")
    for gap in report.gaps:
        if gap.degrades or not report.has_data:
            stderr.say(gap.text)


def _exit_code(report: "Report", fail_on: list[FailOn]) -> Exit:
    if not report.tasks:
        return Exit.USAGE
    if not report.has_data:
        return Exit.NOTHING_TO_JUDGE
    matched = report.verdict.value in fail_on or (report.degraded and FailOn.DEGRADED in fail_on)
    return Exit.FAIL_ON if matched else Exit.OK
