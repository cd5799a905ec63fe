"""Ports and child processes that do not outlive the laboratory."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

from tests.support.servers import _tether

PATIENCE_SECONDS = 120


def reserve_port(cleanup):
    """Return a free port, and keep it from other programs even while nothing listens on it.

    Linux lets a server bind it all the same, as both sides set SO_REUSEADDR.
    """
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def environment(**more):
    """Pass on so little that no PGHOST, REDIS_ADDR or proxy can lead a program elsewhere."""
    return {"PATH": os.environ["PATH"], "TZ": "UTC", "LANG": "C.UTF-8", **more}


class Processes:
    """Start them from a thread that outlives them, as Linux ties the tether to the thread."""

    def __init__(self, folder):
        self._folder = folder
        self._running = {}

    def __contains__(self, name):
        return name in self._running

    def start(self, name, command, log, *, ending=signal.SIGKILL, env=None, **options):
        """Start a program. `ending` is the signal on which it takes its own children along."""
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*_tether(ending.name.removeprefix("SIG")), *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment(**env or {}),
                process_group=0,  # so that Ctrl-C leaves the order of stopping to us
                **{"cwd": self._folder, **options},
            )
        self._running[name] = process, ending, log

    def wait_for(self, name, ready):
        process, _, log = self._running[name]
        give_up = time.monotonic() + PATIENCE_SECONDS
        while not ready():
            if process.poll() is not None or time.monotonic() > give_up:
                raise RuntimeError(f"{name} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)

    def stop(self, name, how=None):
        process, ending, _ = self._running.pop(name)
        process.send_signal(how or ending)
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def stop_all(self):
        for name in reversed(list(self._running)):
            self.stop(name)
