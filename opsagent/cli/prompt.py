"""Reads a chat's lines: with editing and history on a terminal, and plainly from a pipe."""

import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

_PROMPT = "opsagent> "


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
