"""`opsagent investigate`. The work is imported only once the flags have been read."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from opsagent.cli import options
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
    scenario: options.ScenarioFlag = None,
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
    plugins: options.PluginFlag = None,
    runbooks: options.RunbooksFlag = None,
    no_save: options.NoSaveFlag = False,
    audit: options.AuditFlag = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the scope and the plan, and run no task.")
    ] = False,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show all the evidence and its queries.")
    ] = False,
) -> None:
    """Answer a question about an incident: the cause, the evidence, and what to do."""
    with exiting_cleanly() as stderr:
        from opsagent.cli.desk import desk_for
        from opsagent.cli.output import listening, saving, write
        from opsagent.domain.report import DryRun
        from opsagent.render.reading import showing_reading
        from opsagent.runs.choices import Choices
        from opsagent.runs.investigation import prepare
        from opsagent.supervisor.when import TimeFlags

        if record and dry_run:
            raise UsageError(
                "--dry-run runs no task, so --record would have nothing to save.",
                "Give one of the two.",
            )
        choices = Choices(
            prometheus=prometheus,
            loki=loki,
            context=context,
            paths=paths or (),
            demo=demo or scenario is not None,
            scenario=scenario,
            services=services or (),
            namespaces=namespaces or (),
            labels=labels or (),
            tz=tz,
            now=now,
            model="" if no_model else model,
            timeout=timeout,
            plugins=plugins or (),
            runbooks=runbooks or (),
            save=not no_save,
        )
        times, showing = TimeFlags(at, since, start, end), partial(showing_reading, sys.stderr)
        with desk_for(choices, stderr) as desk:
            ready = prepare(desk, question, times, record, showing)
        with listening(audit) as (listener, end_progress):
            with redirect_stdout(sys.stderr):
                report = ready.plan(listener) if dry_run else ready.report(listener)
            end_progress()
            with saving(ready.recorder):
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
        if gap.degrades or gap.broken_plugin or gap.warning or not report.has_data:
            stderr.say(gap.text)


def _exit_code(report: "Report", fail_on: list[FailOn]) -> Exit:
    if not report.tasks:
        return Exit.USAGE
    if not report.has_data:
        return Exit.NOTHING_TO_JUDGE
    matched = report.verdict.value in fail_on or (report.degraded and FailOn.DEGRADED in fail_on)
    return Exit.FAIL_ON if matched else Exit.OK
