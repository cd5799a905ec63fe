"""`opsagent investigate`. The work is imported only once the flags have been read."""

import sys
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from opsagent.app.options import RunOptions
from opsagent.cli.console import Exit, Stderr, can_prompt, exiting_cleanly
from opsagent.cli.options import (
    AuditFlag,
    FailOn,
    Format,
    FormatFlag,
    NoSaveFlag,
    OutputFlag,
    PublishFlag,
    VerboseFlag,
    format_for,
    option,
    with_flags,
)
from opsagent.errors import OutputError, UsageError

if TYPE_CHECKING:
    from opsagent.app.runtime import Runtime
    from opsagent.domain.evidence import AlertGroup
    from opsagent.domain.report import Report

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
class ReportFlags:
    """The flags of `investigate` and `alerts` that say how to run and where the report goes."""

    named_format: FormatFlag = None
    output: OutputFlag = None
    verbose: VerboseFlag = False
    fail_on: Annotated[
        list[FailOn] | None,
        option(
            "--fail-on",
            "WHAT",
            "Exit with 1 on not-healthy, or on incident, inconclusive or degraded. Repeatable.",
        ),
    ] = None
    publish: PublishFlag = None
    yes: Annotated[bool, Option("--yes", "-y", help="Publish without asking.")] = False
    no_save: NoSaveFlag = False
    audit: AuditFlag = None
    review: Annotated[
        bool, Option("--review", help="Show the plan first, to drop a task or move the window.")
    ] = False
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the scope and the plan, and run no task.")
    ] = False

    @property
    def output_format(self) -> Format:
        return format_for(self.named_format, self.output)

    def check(self) -> None:
        """Refuse flags that cannot be used together, or cannot be used here."""
        if self.dry_run and (self.review or self.publish):
            flag = "--review" if self.review else "--publish"
            raise UsageError(
                f"--dry-run runs no task, so {flag} has no use.", "Give one of the two."
            )
        if self.review and not can_prompt():
            raise UsageError(
                "--review needs a terminal to ask on.", "To see the plan elsewhere, give --dry-run."
            )


@with_flags("sources", "window", "services")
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
    options: RunOptions,
    flags: ReportFlags,
    alert: Annotated[
        Path | None,
        option("--alert", "FILE", "An Alertmanager or Grafana webhook body; - is stdin."),
    ] = None,
    record: Annotated[
        Path | None,
        option("--record", "DIR", "Save what the sources answer, for --from to replay."),
    ] = None,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.cli.output import load_runtime

        if question is None and alert is None:
            raise UsageError(
                "There is no question and no alert.",
                'Ask one, such as "why is checkout slow?", or give --alert FILE.',
            )
        if record and flags.dry_run:
            raise UsageError(
                "--dry-run runs no task, so --record would have nothing to save.",
                "Give one of the two.",
            )
        flags.check()
        with load_runtime(replace(options, save=not flags.no_save), stderr) as runtime:
            alerts = _read_alerts(runtime, alert, question or "", stderr) if alert else None
        raise typer.Exit(run_and_report(runtime, question or "", alerts, flags, stderr, record))


def run_and_report(
    runtime: "Runtime",
    question: str,
    alerts: "AlertGroup | None",
    flags: ReportFlags,
    stderr: Stderr,
    record: Path | None = None,
) -> Exit:
    """Investigate, write and publish the report, and return the exit code."""
    from opsagent.app import investigation
    from opsagent.cli.output import RunListeners, edit_plan, write_report

    if flags.publish:
        from opsagent.cli.publish import check_can_publish

        check_can_publish(runtime, flags.publish, flags.yes)
    write = partial(
        write_report, output_format=flags.output_format, path=flags.output, verbose=flags.verbose
    )
    report, failures = None, list[OutputError]()
    try:
        with closing(RunListeners(flags.audit)) as listeners:
            if flags.dry_run:
                with redirect_stdout(sys.stderr):  # a plugin may print
                    dry_run = investigation.plan_only(runtime, question, alerts, listeners)
                listeners.hide_progress()
                write(dry_run)
                return Exit.OK if dry_run.tasks else Exit.USAGE
            edit = partial(edit_plan, listeners=listeners, stderr=stderr) if flags.review else None
            try:
                with redirect_stdout(sys.stderr):
                    report = investigation.investigate(
                        runtime, question, alerts, listener=listeners, record=record, edit_plan=edit
                    )
            except investigation.UnsavedRecordingError as error:
                report = error.report
                failures.append(error)
            listeners.hide_progress()
            write(report)
    except OutputError as error:
        if not report:
            raise
        failures.append(error)
    for failure in failures:
        stderr.say_error(failure)
    if not failures:
        _tell_stderr(report, flags, stderr)
    if flags.publish and report.tasks:
        from opsagent.cli.publish import confirm_and_publish

        confirm_and_publish(runtime, report, flags.publish, flags.yes, stderr)
    return Exit.NOT_WRITTEN if failures else _exit_code(report, flags.fail_on or [], stderr)


def _read_alerts(runtime: "Runtime", path: Path, question: str, stderr: Stderr) -> "AlertGroup":
    from opsagent.app.investigation import read_alerts
    from opsagent.timeparse.parse import TimeFlags, without_times

    alerts = read_alerts(runtime, path)
    time_given = runtime.time_flags != TimeFlags() or without_times(question) != question
    if not (alerts.dated or time_given):
        stderr.say(_UNDATED)
    return alerts


def _tell_stderr(report: "Report", flags: ReportFlags, stderr: Stderr) -> None:
    """Tell the person what went wrong, if the report itself goes to a file or a program."""
    if flags.output_format is not Format.TERMINAL or flags.output or not sys.stdout.isatty():
        if not (report.tasks and report.has_data):
            stderr.say(f"Error: {report.summary}")
        for gap in report.gaps:
            if gap.degrades or gap.broken_plugin or gap.warning or not report.has_data:
                stderr.say(gap.text)
    if flags.output and sys.stderr.isatty() and report.has_data:
        stderr.say(f"{report.summary}\nWrote {report.id or 'the report'} to {flags.output}.")


def _exit_code(report: "Report", fail_on: list[FailOn], stderr: Stderr) -> Exit:
    if not report.tasks:
        return Exit.USAGE
    if not report.has_data:
        return Exit.NOTHING_TO_JUDGE
    states = [report.verdict.value, *([FailOn.DEGRADED] if report.degraded else [])]
    states += [FailOn.NOT_HEALTHY] if states != ["healthy"] else []
    if matched := next((state for state in states if state in fail_on), None):
        stderr.say(f"Failing on {matched}: {report.summary}")
        return Exit.FAIL_ON
    return Exit.OK
