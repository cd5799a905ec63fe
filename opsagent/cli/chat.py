"""`opsagent ask` and `opsagent chat`."""

import io
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from opsagent.cli import options
from opsagent.cli.console import Exit, Stderr, exiting_cleanly, print_out
from opsagent.cli.options import Format, PlainFormat, WindowFlags, taking_flags
from opsagent.errors import UsageError

if TYPE_CHECKING:
    from opsagent.conversation.conversation import Conversation
    from opsagent.domain.answer import Answer

ASK_EXAMPLES = """\b
Examples:
  opsagent ask "what is our runbook for pool exhaustion?" --demo
  opsagent ask "what was order-service's p99 yesterday?" --demo --conversation night
  opsagent ask "and the payment service?" --demo --conversation night

\b
Exit codes: 0 answered, also with "not covered" or a question back, 2 wrong usage,
3 every role failed or had no data, 4 output not written, 70 internal fault, 130 interrupted.
"""

_PROMPT = "opsagent> "

CHAT_EXAMPLES = """\b
Examples:
  opsagent chat --demo
  opsagent chat --context prod --conversation tonight
  opsagent chat --demo --format json < questions.txt

\b
Exit codes: 0 ended, 2 wrong usage, 4 output not written.
With piped input, the highest that `opsagent ask` would give for any line.
"""
_COMMANDS = {
    "/help": "Show this.",
    "/scope": 'Show the default service, window and zone, and what "it" and "then" mean.',
    "/verbose": "Show the route, the skills and all the evidence, or stop showing them.",
    "/reset": "Forget this conversation. Saved investigations stay.",
    "/quit": "Leave. So does Ctrl-D.",
}
_HELP = """Ask in English or Chinese:
  why was checkout slow last night?    then: why do you think so? / show E3 / and payments?
  what is checkout's error rate now?
  what is our runbook for pool exhaustion?
  has this happened before?
  I need a person

{commands}

Ctrl-C cancels a question, or clears the line. Up and Ctrl-R find earlier questions.
Settings and token files are read once, so start the chat again when they change."""
_COMMAND = re.compile(r"/[a-z?]*|exit|quit")  # "/api/orders is slow" is a question


@dataclass(kw_only=True)
class ChatFlags(WindowFlags):
    conversation: options.ConversationFlag = None
    no_save: options.NoSaveFlag = False
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL
    audit: options.AuditFlag = None
    verbose: options.RouteFlag = False


def begin(flags: ChatFlags, stderr: Stderr, *, chat: bool = False) -> "Conversation":
    from opsagent.app.conversation import converse
    from opsagent.cli.output import load_runtime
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


@taking_flags
def ask(
    question: Annotated[str, Argument(metavar="QUESTION", help="In English or Chinese.")],
    flags: ChatFlags,
) -> None:
    with exiting_cleanly() as stderr:
        raise typer.Exit(put(question, begin(flags, stderr), flags, stderr, indent=2))


class LineReader:
    def __init__(self, commands: Sequence[str]) -> None:
        self.interactive = bool(sys.stdin and sys.stdin.isatty())
        self._readline: ModuleType | None = None
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        # Python edits a line only where standard output is the terminal too.
        if self.interactive and sys.stdout.isatty():
            with suppress(ImportError):  # Windows has none, and its console edits lines itself
                self._edit(commands)

    def _edit(self, commands: Sequence[str]) -> None:
        import readline

        def complete(typed: str, nth: int) -> str | None:
            return [*(one for one in commands if one.startswith(typed)), None][nth]

        self._readline = readline
        readline.set_auto_history(False)
        readline.set_completer(complete)
        readline.set_completer_delims("")
        is_libedit = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")

    def remember(self, line: str) -> None:
        if (history := self._readline) and line != history.get_history_item(
            history.get_current_history_length()
        ):
            history.add_history(line)

    def forget(self) -> None:
        if self._readline:
            self._readline.clear_history()

    def read(self) -> str | None:
        """None at the end of the input."""
        if self.interactive and sys.stdout.isatty():
            try:
                return input(_PROMPT)
            except EOFError:
                print()
                return None
        if self.interactive:
            print(_PROMPT, end="", file=sys.stderr, flush=True)
        return (sys.stdin and sys.stdin.readline()) or None


@taking_flags
def chat(flags: ChatFlags) -> None:
    with exiting_cleanly() as stderr:
        talk = begin(flags, stderr, chat=True)
        raise typer.Exit(_Chat(talk, flags, stderr, LineReader(list(_COMMANDS))).run())


@dataclass
class _Chat:
    talk: "Conversation"
    flags: ChatFlags
    stderr: Stderr
    prompt: LineReader
    worst: int = Exit.OK

    def run(self) -> int:
        if self.prompt.interactive:
            self._greet()
        while True:
            try:
                if not self._next():
                    return Exit.OK if self.prompt.interactive else self.worst
            except KeyboardInterrupt:
                if not self.prompt.interactive:
                    raise  # or nothing could stop a long file of questions
                self.stderr.say("")

    def _greet(self) -> None:
        from opsagent.util.text import one_line

        for question in self.talk.questions():
            self.prompt.remember(one_line(question))
        connected = ", ".join(self.talk.bench.connected()) or "nothing; see `opsagent doctor`"
        self.stderr.say(f"Connected: {connected}.\nAsk a question. /help helps, Ctrl-D leaves.\n")

    def _next(self) -> bool:
        """Whether there may be more."""
        if (line := self.prompt.read()) is None:
            return False
        if not (line := self.talk.bench.mask(line).strip()):
            return True
        self.prompt.remember(line)
        if line.lower() in ("/quit", "/exit", "quit", "exit"):
            return False
        try:
            with exiting_cleanly() as stderr:
                stderr.mask = self.stderr.mask
                self._take(line)
        except typer.Exit as failure:
            if failure.exit_code == Exit.NOT_WRITTEN or (
                failure.exit_code == Exit.INTERRUPTED and not self.prompt.interactive
            ):
                raise
            self.worst = max(self.worst, failure.exit_code)
        self._say("")
        return True

    def _take(self, line: str) -> None:
        if _COMMAND.fullmatch(line.lower()):
            self._say(self._obey(line.lower()))
            return
        if not self.prompt.interactive and self.flags.output_format is PlainFormat.TERMINAL:
            self._say(f"> {line}")
        self.worst = max(self.worst, put(line, self.talk, self.flags, self.stderr))

    def _obey(self, command: str) -> str:
        match command:
            case "/help" | "/?" | "/":
                listed = (f"  {name:<9} {does}" for name, does in _COMMANDS.items())
                return _HELP.format(commands="\n".join(listed))
            case "/scope":
                focus = self.talk.focus()
                return self.talk.bench.mask(
                    focus.describe(self.talk.bench.clock(focus.defaults)[1])
                )
            case "/verbose":
                self.flags.verbose = not self.flags.verbose
                return f"Verbose is {'on' if self.flags.verbose else 'off'}."
            case "/reset":
                self.talk.forget()
                self.prompt.forget()
                return "This conversation is forgotten."
        raise UsageError(f"There is no command {command}.", f"There are: {', '.join(_COMMANDS)}.")

    def _say(self, text: str) -> None:
        """With JSON, standard output holds nothing but answers."""
        if self.flags.output_format is PlainFormat.TERMINAL:
            print_out(f"{text}\n")
        elif text:
            self.stderr.say(text)
