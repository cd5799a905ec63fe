"""`opsagent chat`. The work is imported only once the flags have been read."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import typer

from opsagent.cli.exits import Exit, Stderr, exiting_cleanly
from opsagent.cli.flags import taking_flags
from opsagent.cli.options import PlainFormat
from opsagent.cli.printing import print_out
from opsagent.cli.prompt import LineReader
from opsagent.cli.talk import ChatFlags, begin, put
from opsagent.errors import UsageError

if TYPE_CHECKING:
    from opsagent.conversation.conversation import Conversation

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
