"""Runs the command in a real pseudo-terminal."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager

from opsagent.util.text import printable

PROMPT = "opsagent> "
_PATIENCE = 90
# As a shell does: the terminal must be the process's own for Ctrl-C to reach it.
_START = (
    "import fcntl, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "signal.signal(signal.SIGINT, signal.default_int_handler); "
    "from opsagent.cli.main import run; run()"
)


class Terminal:
    def __init__(self, process, keyboard):
        self.process, self._fd, self._unread = process, keyboard, b""

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def until(self, text):
        """Wait for `text`, and return what was shown up to it, without escape sequences."""
        give_up = time.monotonic() + _PATIENCE
        while text.encode() not in self._unread:
            assert time.monotonic() < give_up, f"no {text!r} in {self._unread!r}"
            if select.select([self._fd], [], [], 1)[0]:
                self._unread += os.read(self._fd, 65536)
        shown, _, self._unread = self._unread.partition(text.encode())
        return printable(shown.decode(errors="replace"))

    def enter(self, keys):
        self.type(keys + "\r")
        self.until("\n")
        return self.until(PROMPT)

    def interrupt_the_prompt(self):
        """Press Ctrl-C until it works: Python misses a signal while it is still echoing a key."""
        for _ in range(_PATIENCE):
            self.type("\x03")
            while PROMPT.encode() not in self._unread and select.select([self._fd], [], [], 2)[0]:
                self._unread += os.read(self._fd, 65536)
            if PROMPT.encode() in self._unread:
                break
        self.until(PROMPT)


@contextmanager
def terminal(*arguments):
    keyboard, screen = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    environment = os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull}
    process = subprocess.Popen(
        [sys.executable, "-c", _START, *arguments],
        stdin=screen,
        stdout=screen,
        stderr=screen,
        env=environment,
        start_new_session=True,
    )
    os.close(screen)
    try:
        yield Terminal(process, keyboard)
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
