"""`opsagent investigate`."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from opsagent.cli import options
from opsagent.cli.console import Exit, Stderr, exiting_cleanly, someone_is_there
from opsagent.cli.options import FailOn, Format, WindowFlags, option, taking_flags
from opsagent.errors import OutputError, UsageError

if TYPE_CHECKING:
    from opsagent.app.investigation import Investigation
    from opsagent.app.runtime import RunOptions
    from opsagent.cli.output import RunListeners
    from opsagent.domain.report import DryRun, Report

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
class ReportFlags(WindowFlags):
    services: Annotated[
        list[str] | None,
        option("--service", "NAME", "Only harm to this service is an incident. Repeatable."),
    ] = None
    named_format: options.FormatFlag = None
    output: options.OutputFlag = None
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show all the evidence and its queries.")
    ] = False
    fail_on: Annotated[
        list[FailOn] | None,
        option(
            "--fail-on",
            "WHAT",
            "Exit with 1 on not-healthy, or on incident, inconclusive or degraded. Repeatable.",
        ),
    ] = None
    publish: options.PublishFlag = None
    yes: Annotated[bool, Option("--yes", "-y", help="Publish without asking.")] = False
    no_save: options.NoSaveFlag = False
    audit: options.AuditFlag = None
    review: Annotated[
        bool, Option("--review", help="Show the plan first, to drop a task or move the window.")
    ] = False
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the scope and the plan, and run no task.")
    ] = False

    @property
    def output_format(self) -> Format:
        return options.format_for(self.named_format, self.output)

    def for_one_run(self) -> "RunOptions":
        if self.dry_run and (self.review or self.publish):
            flag = "--review" if self.review else "--publish"
            raise UsageError(
                f"--dry-run runs no task, so {flag} has no use.", "Give one of the two."
            )
        if self.review and not someone_is_there():
            raise UsageError(
                "--review needs a terminal to ask on.", "To see the plan elsewhere, give --dry-run."
            )
        return self.choices(services=self.services or (), save=not self.no_save)


def carry_out(ready: "Investigation", flags: ReportFlags, stderr: Stderr) -> Exit:
    from opsagent.cli.output import listening, saving, write
    from opsagent.domain.report import DryRun, Report

    if flags.publish:
        from opsagent.cli.publish import check_can_publish

        check_can_publish(ready.desk, flags.publish, flags.yes)
    report = None
    try:
        with listening(flags.audit) as watchers:
            with redirect_stdout(sys.stderr):
                report = _run(ready, flags, watchers, stderr)
            watchers.clear_progress()
            with saving(ready.recorder):
                write(report, flags.output_format, flags.output, flags.verbose)
    except OutputError as unwritten:
        if not (flags.publish and isinstance(report, Report)):
            raise
        stderr.say(f"Error: {unwritten.problem}\n{unwritten.fix}".rstrip())
        _publish(ready, report, flags, stderr)
        return Exit.NOT_WRITTEN
    if isinstance(report, DryRun):
        return Exit.OK if report.tasks else Exit.USAGE
    if flags.output_format is not Format.TERMINAL or flags.output or not sys.stdout.isatty():
        _warn(report, stderr)
    if flags.output and sys.stderr.isatty() and report.has_data:
        stderr.say(f"{report.summary}\nWrote {report.id or 'the report'} to {flags.output}.")
    _publish(ready, report, flags, stderr)
    return _exit_code(report, flags.fail_on or [], stderr)


def _run(
    ready: "Investigation", flags: ReportFlags, watchers: "RunListeners", stderr: Stderr
) -> "Report | DryRun":
    if not flags.review:
        return ready.plan(watchers) if flags.dry_run else ready.report(watchers)
    from opsagent.app.investigation import PlanDraft, Review
    from opsagent.cli.output import edit

    def edit_undisturbed(draft: PlanDraft) -> None:
        watchers.clear_progress()
        edit(draft, stderr)
        watchers.show_progress()

    return Review(ready, edit_undisturbed).report(watchers)


def _publish(ready: "Investigation", report: "Report", flags: ReportFlags, stderr: Stderr) -> None:
    if flags.publish and report.tasks:
        from opsagent.cli.publish import publish_asking

        publish_asking(ready.desk, report, flags.publish, flags.yes, stderr)


def _warn(report: "Report", stderr: Stderr) -> None:
    """What went wrong must reach a person even when the report goes to a program."""
    if not (report.tasks and report.has_data):
        stderr.say(f"Error: {report.summary}")
    for gap in report.gaps:
        if gap.degrades or gap.broken_plugin or gap.warning or not report.has_data:
            stderr.say(gap.text)


def _exit_code(report: "Report", fail_on: list[FailOn], stderr: Stderr) -> Exit:
    if not report.tasks:
        return Exit.USAGE
    if not report.has_data:
        return Exit.NOTHING_TO_JUDGE
    found = [report.verdict.value, *([FailOn.DEGRADED] if report.degraded else [])]
    found += [FailOn.NOT_HEALTHY] if found != ["healthy"] else []
    if matched := next((one for one in found if one in fail_on), None):
        stderr.say(f"Failing on {matched}: {report.summary}")
        return Exit.FAIL_ON
    return Exit.OK


@dataclass(kw_only=True)
class InvestigateFlags(ReportFlags):
    alert: Annotated[
        Path | None,
        option("--alert", "FILE", "An Alertmanager or Grafana webhook body; - is stdin."),
    ] = None
    record: Annotated[
        Path | None,
        option("--record", "DIR", "Save what the sources answer, for --from to replay."),
    ] = None


@taking_flags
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
    flags: InvestigateFlags,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.investigation import prepare
        from opsagent.cli.output import load_runtime
        from opsagent.render.progress import showing_reading

        if question is None and flags.alert is None:
            raise UsageError(
                "There is no question and no alert.",
                'Ask one, such as "why is checkout slow?", or give --alert FILE.',
            )
        if flags.record and flags.dry_run:
            raise UsageError(
                "--dry-run runs no task, so --record would have nothing to save.",
                "Give one of the two.",
            )
        showing = partial(showing_reading, sys.stderr)
        with load_runtime(flags.for_one_run(), stderr) as desk:
            if flags.alert is None:
                ready = prepare(desk, question or "", flags.times(), flags.record, showing)
            else:
                from opsagent.app.investigation import prepare_for_alerts, read_alerts
                from opsagent.timeparse.parse import without_times

                group, times = read_alerts(desk, flags.alert), flags.times()
                timed = flags.at or flags.since or flags.start or flags.end
                if not (group.dated or timed or (question and without_times(question) != question)):
                    stderr.say(_UNDATED)
                ready = prepare_for_alerts(desk, group, question, times, flags.record, showing)
        raise typer.Exit(carry_out(ready, flags, stderr))
