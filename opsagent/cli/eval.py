"""`opsagent eval`. The work is imported only once the flags have been read."""

import os
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from typer import Argument

from opsagent.app.options import RunOptions
from opsagent.cli.console import Exit, Stderr, exiting_cleanly
from opsagent.cli.options import Format, PlainFormat, format_for, option, output_option, with_flags
from opsagent.errors import UsageError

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


@with_flags("model", "no_model", "timeout", "plugins")
def evaluate(
    folders: Annotated[
        list[Path], Argument(metavar="DIR", help="A case, or any folder above cases.")
    ],
    when: Annotated[
        When,
        option("--when", "HOW", "Which time to give: exact (the default), vague or none."),
    ] = When.EXACT,
    named_format: Annotated[
        PlainFormat | None, option("--format", "FORMAT", "terminal (the default) or json.")
    ] = None,
    output: Annotated[
        Path | None, output_option("Write the scores here. .json sets the format.")
    ] = None,
    fail_under: Annotated[
        float | None,
        option("--fail-under", "PERCENT", "Exit with 1 if fewer of the cases are right."),
    ] = None,
    jobs: Annotated[
        int | None, option("--jobs", "N", "Cases at a time; by default one a core, up to 8.")
    ] = None,
    *,
    options: RunOptions,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.cli.output import load_runtime, write_rendered
        from opsagent.evaluation.cases import find_cases
        from opsagent.evaluation.run import score_cases
        from opsagent.render.scorecard import (
            problems,
            scorecard_json,
            scorecard_text,
            showing_scoring,
        )

        _check_numbers(fail_under, jobs)
        as_json = (named_format or format_for(None, output)) == "json"
        with load_runtime(options, stderr) as runtime:
            cases = find_cases(folders, stderr.say)
            _check_output(output, cases)
            with showing_scoring(sys.stderr, len(cases)) as on_scored:
                card = score_cases(cases, runtime, when.value, jobs, on_scored)
        # What went wrong must reach a person even if the scores go to a file or a program.
        if output or as_json or not sys.stdout.isatty():
            for problem in problems(card):
                stderr.say(problem)

        def render(stream: TextIO) -> str:
            return scorecard_json(card) if as_json else scorecard_text(card, stream)

        write_rendered(render, Format.JSON if as_json else Format.TERMINAL, output, "scores")
        raise typer.Exit(_exit_code(card, fail_under, stderr))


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


def _exit_code(card: "Scorecard", fail_under: float | None, stderr: Stderr) -> Exit:
    if all(case.verdict is None for case in card.cases):
        stderr.say("Error: no case gave a report.")
        return Exit.NOTHING_TO_JUDGE
    right, of = card.overall.right
    if fail_under is not None and 100 * right < fail_under * of:
        stderr.say(f"Right in {right} of {of} ({right / of:.1%}), which is under {fail_under:g}%.")
        return Exit.FAIL_ON
    return Exit.OK
