"""What `ask` and `chat` share: their flags, and putting one question."""

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from opsagent.cli import options
from opsagent.cli.exits import Exit, Stderr
from opsagent.cli.options import Format, PlainFormat
from opsagent.cli.printing import print_out

if TYPE_CHECKING:
    from opsagent.conversation.conversation import Conversation
    from opsagent.domain.answer import Answer


@dataclass(kw_only=True)
class Flags:
    prometheus: options.PrometheusFlag = None
    loki: options.LokiFlag = None
    context: options.ContextFlag = None
    paths: options.FromFlag = None
    demo: options.DemoFlag = False
    scenario: options.ScenarioFlag = None
    runbooks: options.RunbooksFlag = None
    conversation: options.ConversationFlag = None
    no_save: options.NoSaveFlag = False
    namespaces: options.NamespaceFlag = None
    labels: options.LabelFlag = None
    at: options.AtFlag = None
    since: options.SinceFlag = None
    start: options.StartFlag = None
    end: options.EndFlag = None
    tz: options.TzFlag = None
    now: options.NowFlag = None
    model: options.ModelFlag = None
    no_model: options.NoModelFlag = False
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL
    timeout: options.TimeoutFlag = None
    plugins: options.PluginFlag = None
    audit: options.AuditFlag = None
    verbose: options.RouteFlag = False


def taking_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the fields of `Flags` in place of the command's last parameter."""
    *own, _ = inspect.signature(command).parameters.values()
    parameters = [*own, *inspect.signature(Flags).parameters.values()]

    @wraps(command)
    def run(**given: Any) -> None:
        command(*[given.pop(parameter.name) for parameter in own], Flags(**given))

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def begin(flags: Flags, stderr: Stderr, *, chat: bool = False) -> "Conversation":
    from opsagent.cli.desk import desk_for
    from opsagent.render.reading import showing_reading
    from opsagent.runs.choices import Choices
    from opsagent.runs.talk import converse
    from opsagent.supervisor.when import TimeFlags

    choices = Choices(
        prometheus=flags.prometheus,
        loki=flags.loki,
        context=flags.context,
        paths=flags.paths or (),
        demo=flags.demo or flags.scenario is not None,
        scenario=flags.scenario,
        runbooks=flags.runbooks or (),
        save=not flags.no_save,
        namespaces=flags.namespaces or (),
        labels=flags.labels or (),
        tz=flags.tz,
        now=flags.now,
        model="" if flags.no_model else flags.model,
        timeout=flags.timeout,
        plugins=flags.plugins or (),
    )
    times = TimeFlags(flags.at, flags.since, flags.start, flags.end)
    showing = partial(showing_reading, sys.stderr)
    with desk_for(choices, stderr) as desk:
        return converse(desk, flags.conversation, times, stderr.say, showing, chat=chat)


def put(
    question: str, talk: "Conversation", flags: Flags, stderr: Stderr, indent: int | None = None
) -> Exit:
    """Prints the answer before the audit log is closed, whose failure must not cost it."""
    from opsagent.cli.output import deliver, listening
    from opsagent.render.json import answer_json

    with listening(flags.audit) as (listener, clear_progress):
        with redirect_stdout(sys.stderr):  # a plugin may print
            answer = talk.ask(question, listener)
        clear_progress()
        if flags.output_format is PlainFormat.JSON:
            deliver(answer_json(answer, indent), Format.JSON)
            of_reports = [gap for part in answer.parts if part.report for gap in part.report.gaps]
            urgent = (gap for gap in (*answer.gaps, *of_reports) if gap.degrades or gap.warning)
            for text in dict.fromkeys(gap.text for gap in urgent):
                stderr.say(text)
        else:
            from opsagent.render.answer import answer_text

            print_out(answer_text(answer, flags.verbose, sys.stdout))
    return _exit_code(answer)


def _exit_code(answer: "Answer") -> Exit:
    from opsagent.domain.answer import Outcome

    spoke = (part for part in answer.parts if part.outcome is not Outcome.HANDED_OFF)
    in_vain = [p.outcome is Outcome.FAILED or (p.report and not p.report.has_data) for p in spoke]
    return Exit.NOTHING_TO_JUDGE if in_vain and all(in_vain) else Exit.OK
