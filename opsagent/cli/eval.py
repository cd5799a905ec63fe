"""`opsagent eval`. The work is imported only once the flags have been read."""

import io
import os
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from typer import Argument

from opsagent.cli import options
from opsagent.cli.console import Exit, Stderr, exiting_cleanly, print_out
from opsagent.cli.options import PlainFormat, option
from opsagent.errors import OutputError, UsageError

if TYPE_CHECKING:
    from opsagent.domain.scorecard import Scorecard
    from opsagent.evaluation.cases import Case

EXAMPLES = """\b
Examples:
  opsagent investigate "why was checkout slow at 22:00?" --record incidents/checkout
  echo '{"root_cause_service": "payments"}' > incidents/checkout/case.json
  opsagent eval incidents --no-model --fail-under 80

\b
Exit codes: 0 scored, 1 below --fail-under, 2 wrong usage or no cases,
3 no case gave a report, 4 output not written, 70 internal fault, 130 interrupted.
"""


class When(StrEnum):
    EXACT = "exact"
    VAGUE = "vague"
    NONE = "none"


def evaluate(
    folders: Annotated[
        list[Path], Argument(metavar="DIR", help="A case, or any folder above cases.")
    ],
    when: Annotated[
        When,
        option("--when", "HOW", "The time it is told: exact (the default), vague or none."),
    ] = When.EXACT,
    model: options.ModelFlag = None,
    no_model: options.NoModelFlag = False,
    named_format: Annotated[
        PlainFormat | None, option("--format", "FORMAT", "terminal (the default) or json.")
    ] = None,
    output: Annotated[
        Path | None, options.output_option("Write the scores here. .json sets the format.")
    ] = None,
    fail_under: Annotated[
        float | None,
        option("--fail-under", "PERCENT", "Exit with 1 if fewer of the cases are right."),
    ] = None,
    jobs: Annotated[
        int | None, option("--jobs", "N", "Cases at a time; by default one a core, up to 8.")
    ] = None,
    timeout: options.TimeoutFlag = None,
    plugins: options.PluginFlag = None,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.runtime import RunOptions
        from opsagent.cli.output import load_runtime
        from opsagent.evaluation.cases import find_cases
        from opsagent.evaluation.run import score
        from opsagent.render.scorecard import showing_scoring

        _check_numbers(fail_under, jobs)
        output_format = named_format or _format_by_ending(output)
        choices = RunOptions(
            model="" if no_model else model, timeout=timeout, plugins=plugins or ()
        )
        with load_runtime(choices, stderr) as desk:
            cases = find_cases(folders, stderr.say)
            _check_output(output, cases)
            with showing_scoring(sys.stderr, len(cases)) as tell:
                card = score(cases, desk, when.value, jobs, tell)
        if output or output_format is PlainFormat.JSON or not sys.stdout.isatty():
            _warn(card, stderr)
        _write(card, output_format, output)
        raise typer.Exit(_exit_code(card, fail_under, stderr))


def _format_by_ending(output: Path | None) -> PlainFormat:
    is_json = options.format_for(None, output) is options.Format.JSON
    return PlainFormat.JSON if is_json else PlainFormat.TERMINAL


def _check_numbers(fail_under: float | None, jobs: int | None) -> None:
    if jobs is not None and jobs < 1:
        raise UsageError(f"--jobs is {jobs}.", "Give 1 or more.")
    # 0.8 would let nearly anything pass, and surely means 80.
    if fail_under is not None and not (fail_under == 0 or 1 <= fail_under <= 100):
        raise UsageError(
            f"--fail-under is {fail_under:g}.", "Give a percentage from 1 to 100, such as 80."
        )


def _check_output(output: Path | None, cases: Sequence["Case"]) -> None:
    if output and Path(os.path.realpath(output)).parent in {c.path.resolve() for c in cases}:
        raise UsageError(
            f"{output} is in a case's folder, where the next run would read it.",
            "Give --output a file elsewhere.",
        )


def _warn(card: "Scorecard", stderr: Stderr) -> None:
    """What went wrong must reach a person even when the scores go to a program."""
    from opsagent.render.scorecard import problems

    for problem in problems(card):
        stderr.say(problem)


def _write(card: "Scorecard", chosen: PlainFormat, path: Path | None) -> None:
    if path is None:
        print_out(_rendered(card, chosen, sys.stdout))
        return
    try:
        path.write_text(_rendered(card, chosen, io.StringIO()), "utf-8")
    except OSError as error:
        _write(card, chosen, None)
        raise OutputError(
            f"Cannot write {path}: {error.strerror}.",
            "The scores went to standard output instead; check the path given to --output.",
        ) from error


def _rendered(card: "Scorecard", chosen: PlainFormat, stream: TextIO) -> str:
    from opsagent.render.scorecard import scorecard_json, scorecard_text

    return scorecard_json(card) if chosen is PlainFormat.JSON else scorecard_text(card, stream)


def _exit_code(card: "Scorecard", fail_under: float | None, stderr: Stderr) -> Exit:
    if all(case.verdict is None for case in card.cases):
        stderr.say("Error: no case gave a report.")
        return Exit.NOTHING_TO_JUDGE
    right, of = card.overall.right
    if fail_under is not None and 100 * right < fail_under * of:
        stderr.say(f"Right in {right} of {of} ({right / of:.1%}), which is under {fail_under:g}%.")
        return Exit.FAIL_ON
    return Exit.OK
