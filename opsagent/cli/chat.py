"""`opsagent ask` and `opsagent chat`. The work is imported only once the flags have been read."""

import io
import re
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout, suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from opsagent.app.options import RunOptions
from opsagent.cli.console import Exit, Stderr, exiting_cleanly, print_out
from opsagent.cli.options import (
    AuditFlag,
    ConversationFlag,
    Format,
    NoSaveFlag,
    PlainFormat,
    PlainFormatFlag,
    with_flags,
)
from opsagent.errors import UsageError
from opsagent.util.text import one_line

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
class ChatFlags:
    conversation: ConversationFlag = None
    no_save: NoSaveFlag = False
    output_format: PlainFormatFlag = PlainFormat.TERMINAL
    audit: AuditFlag = None
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show the route, the skills and all the evidence.")
    ] = False


@with_flags("sources", "window")
def ask(
    question: Annotated[str, Argument(metavar="QUESTION", help="In English or Chinese.")],
    options: RunOptions,
    flags: ChatFlags,
) -> None:
    with exiting_cleanly() as stderr:
        raise typer.Exit(_answer(question, _start(options, flags, stderr), flags, stderr, indent=2))


@with_flags("sources", "window")
def chat(options: RunOptions, flags: ChatFlags) -> None:
    with exiting_cleanly() as stderr:
        conversation = _start(options, flags, stderr, chat=True)
        raise typer.Exit(_Chat(conversation, flags, stderr, LineReader(list(_COMMANDS))).run())


def _start(
    options: RunOptions, flags: ChatFlags, stderr: Stderr, *, chat: bool = False
) -> "Conversation":
    from opsagent.app.conversation import start_conversation
    from opsagent.cli.output import load_runtime

    with load_runtime(replace(options, save=not flags.no_save), stderr) as runtime:
        return start_conversation(runtime, flags.conversation, stderr.say, chat=chat)


def _answer(
    question: str,
    conversation: "Conversation",
    flags: ChatFlags,
    stderr: Stderr,
    indent: int | None = None,
) -> Exit:
    """Answer one question. It is printed before the audit log is closed, as closing may fail."""
    from opsagent.cli.output import RunListeners, write_text
    from opsagent.render.shared import answer_json

    with closing(RunListeners(flags.audit)) as listeners:
        with redirect_stdout(sys.stderr):  # a plugin may print
            answer = conversation.ask(question, listeners)
        listeners.hide_progress()
        if flags.output_format is PlainFormat.JSON:
            write_text(answer_json(answer, indent), Format.JSON)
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

    answered = (part for part in answer.parts if part.outcome is not Outcome.HANDED_OFF)
    failed = [p.outcome is Outcome.FAILED or (p.report and not p.report.has_data) for p in answered]
    return Exit.NOTHING_TO_JUDGE if failed and all(failed) else Exit.OK


class LineReader:
    """Reads a chat's lines: with editing and history on a terminal, and plainly from a pipe."""

    def __init__(self, commands: Sequence[str]) -> None:
        self.interactive = bool(sys.stdin and sys.stdin.isatty())
        self._readline: ModuleType | None = None
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        # Python edits a line only where standard output is the terminal too.
        if self.interactive and sys.stdout.isatty():
            with suppress(ImportError):  # Windows has none, and its console edits lines itself
                self._enable_editing(commands)

    def _enable_editing(self, commands: Sequence[str]) -> None:
        import readline

        def complete(typed: str, nth: int) -> str | None:
            return [*(name for name in commands if name.startswith(typed)), None][nth]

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
        """Return the next line, or None at the end of the input."""
        if self.interactive and sys.stdout.isatty():
            try:
                return input(_PROMPT)
            except EOFError:
                print()
                return None
        if self.interactive:
            print(_PROMPT, end="", file=sys.stderr, flush=True)
        return (sys.stdin and sys.stdin.readline()) or None


@dataclass
class _Chat:
    """The loop of `opsagent chat`."""

    conversation: "Conversation"
    flags: ChatFlags
    stderr: Stderr
    reader: LineReader
    worst: int = Exit.OK  # the highest exit code of any line

    def run(self) -> int:
        if self.reader.interactive:
            self._greet()
        while True:
            try:
                if not self._step():
                    return Exit.OK if self.reader.interactive else self.worst
            except KeyboardInterrupt:
                if not self.reader.interactive:
                    raise  # or nothing could stop a long file of questions
                self.stderr.say("")

    def _greet(self) -> None:
        for question in self.conversation.questions():
            self.reader.remember(one_line(question))
        connected = (
            ", ".join(self.conversation.backend.connected()) or "nothing; see `opsagent doctor`"
        )
        self.stderr.say(
            f"Connected: {connected}.\nAsk a question. Type /help for help, or Ctrl-D to leave.\n"
        )

    def _step(self) -> bool:
        """Read and handle one line. Return False when the chat is over."""
        if (line := self.reader.read()) is None:
            return False
        if not (line := self.conversation.backend.mask(line).strip()):
            return True
        self.reader.remember(line)
        if line.lower() in ("/quit", "/exit", "quit", "exit"):
            return False
        try:
            with exiting_cleanly() as stderr:
                stderr.mask = self.stderr.mask
                self._handle(line)
        except typer.Exit as failure:
            if failure.exit_code == Exit.NOT_WRITTEN or (
                failure.exit_code == Exit.INTERRUPTED and not self.reader.interactive
            ):
                raise
            self.worst = max(self.worst, failure.exit_code)
        self._say("")
        return True

    def _handle(self, line: str) -> None:
        if _COMMAND.fullmatch(line.lower()):
            self._say(self._run_command(line.lower()))
            return
        if not self.reader.interactive and self.flags.output_format is PlainFormat.TERMINAL:
            self._say(f"> {line}")
        self.worst = max(self.worst, _answer(line, self.conversation, self.flags, self.stderr))

    def _run_command(self, command: str) -> str:
        match command:
            case "/help" | "/?" | "/":
                listed = (f"  {name:<9} {does}" for name, does in _COMMANDS.items())
                return _HELP.format(commands="\n".join(listed))
            case "/scope":
                focus = self.conversation.focus()
                return self.conversation.backend.mask(
                    focus.describe(self.conversation.backend.clock(focus.defaults)[1])
                )
            case "/verbose":
                self.flags.verbose = not self.flags.verbose
                return f"Verbose is {'on' if self.flags.verbose else 'off'}."
            case "/reset":
                self.conversation.forget()
                self.reader.forget()
                return "This conversation is forgotten."
        raise UsageError(f"There is no command {command}.", f"There are: {', '.join(_COMMANDS)}.")

    def _say(self, text: str) -> None:
        """Print a remark. With JSON it goes to stderr, so that stdout holds only answers."""
        if self.flags.output_format is PlainFormat.TERMINAL:
            print_out(f"{text}\n")
        elif text:
            self.stderr.say(text)
