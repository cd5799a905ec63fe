"""What `ask` and `chat` share: their flags, and putting one question."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from opsagent.cli import options
from opsagent.cli.exits import Exit, Stderr
from opsagent.cli.flags import WindowFlags
from opsagent.cli.options import Format, PlainFormat
from opsagent.cli.printing import print_out

if TYPE_CHECKING:
    from opsagent.conversation.conversation import Conversation
    from opsagent.domain.answer import Answer


@dataclass(kw_only=True)
class ChatFlags(WindowFlags):
    conversation: options.ConversationFlag = None
    no_save: options.NoSaveFlag = False
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL
    audit: options.AuditFlag = None
    verbose: options.RouteFlag = False


def begin(flags: ChatFlags, stderr: Stderr, *, chat: bool = False) -> "Conversation":
    from opsagent.app.conversation import converse
    from opsagent.cli.desk import load_runtime
    from opsagent.render.progress import showing_reading

    showing = partial(showing_reading, sys.stderr)
    with load_runtime(flags.choices(save=not flags.no_save), stderr) as desk:
        return converse(desk, flags.conversation, flags.times(), stderr.say, showing, chat=chat)


def put(
    question: str, talk: "Conversation", flags: ChatFlags, stderr: Stderr, indent: int | None = None
) -> Exit:
    """Prints the answer before the audit log is closed, whose failure must not cost it."""
    from opsagent.cli.output import deliver, listening
    from opsagent.render.shared import answer_json

    with listening(flags.audit) as watchers:
        with redirect_stdout(sys.stderr):  # a plugin may print
            answer = talk.ask(question, watchers)
        watchers.clear_progress()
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
