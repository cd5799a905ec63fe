"""`opsagent ask`. The work is imported only once the flags have been read."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from opsagent.cli import options
from opsagent.cli.exits import Exit, exiting_cleanly
from opsagent.cli.options import PlainFormat
from opsagent.cli.printing import print_out

if TYPE_CHECKING:
    from opsagent.domain.answer import Answer

EXAMPLES = """\b
Examples:
  opsagent ask "what is our runbook for pool exhaustion?" --demo
  opsagent ask "what was order-service's p99 yesterday?" --demo --conversation night
  opsagent ask "and the payment service?" --demo --conversation night

\b
Exit codes: 0 answered, also with "not covered" or a question back, 2 wrong usage,
3 every role failed or had no data, 4 output not written, 70 internal fault, 130 interrupted.
"""


def ask(
    question: Annotated[str, Argument(metavar="QUESTION", help="In English or Chinese.")],
    prometheus: options.PrometheusFlag = None,
    loki: options.LokiFlag = None,
    context: options.ContextFlag = None,
    paths: options.FromFlag = None,
    demo: options.DemoFlag = False,
    scenario: options.ScenarioFlag = None,
    runbooks: options.RunbooksFlag = None,
    conversation: options.ConversationFlag = None,
    no_save: options.NoSaveFlag = False,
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
    audit: options.AuditFlag = None,
    verbose: options.RouteFlag = False,
) -> None:
    """Ask anything on call: runbooks, live numbers, past incidents, or why something broke."""
    with exiting_cleanly() as stderr:
        from opsagent.cli.desk import desk_for
        from opsagent.cli.output import listening
        from opsagent.render.answer import answer_json, answer_text
        from opsagent.render.reading import showing_reading
        from opsagent.runs.choices import Choices
        from opsagent.runs.talk import converse
        from opsagent.supervisor.when import TimeFlags

        choices = Choices(
            prometheus=prometheus,
            loki=loki,
            context=context,
            paths=paths or (),
            demo=demo or scenario is not None,
            scenario=scenario,
            runbooks=runbooks or (),
            save=not no_save,
            namespaces=namespaces or (),
            labels=labels or (),
            tz=tz,
            now=now,
            model="" if no_model else model,
            timeout=timeout,
            plugins=plugins or (),
        )
        times, showing = TimeFlags(at, since, start, end), partial(showing_reading, sys.stderr)
        with desk_for(choices, stderr) as desk:
            talk = converse(desk, conversation, times, stderr.say, showing)
            with listening(audit) as (listener, _):
                answer = talk.ask(question, listener)
        if output_format is PlainFormat.JSON:
            print_out(answer_json(answer))
            for gap in (gap for gap in answer.gaps if gap.degrades):
                stderr.say(gap.text)
        else:
            print_out(answer_text(answer, verbose, sys.stdout))
        raise typer.Exit(_exit_code(answer))


def _exit_code(answer: "Answer") -> Exit:
    from opsagent.domain.answer import Outcome

    spoke = (part for part in answer.parts if part.outcome is not Outcome.HANDED_OFF)
    in_vain = [p.outcome is Outcome.FAILED or (p.report and not p.report.has_data) for p in spoke]
    return Exit.NOTHING_TO_JUDGE if in_vain and all(in_vain) else Exit.OK
