"""Exports to otel-tui, which uses the Collector's own OTLP receiver, and reads its screen."""

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
from collections import defaultdict

import pytest

from tests.support import servers
from tests.support.scripted_model import calling, sound_finding

TOKEN = "a-token-for-the-collector"
_OWNING_THE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)
_DRAWN = re.compile(
    r"\x1b\[(\d+);(\d+)H|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\].*?(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|(.)"
)


class Screen:
    def __init__(self, keyboard):
        self.keyboard, self._written = keyboard, b""

    def showing(self, pattern):
        give_up = time.monotonic() + 30
        while select.select([self.keyboard], [], [], 0.2)[0] or not re.search(pattern, self._text):
            assert time.monotonic() < give_up, f"no {pattern} in\n{self._text}"
            if select.select([self.keyboard], [], [], 0)[0]:
                self._written += os.read(self.keyboard, 65536)
        return self._text

    @property
    def _text(self):
        rows, row, column = defaultdict(lambda: [" "] * 400), 0, 0
        for to_row, to_column, letter in _DRAWN.findall(self._written.decode(errors="replace")):
            if to_row:
                row, column = int(to_row), int(to_column)
            elif letter and column < 400:
                rows[row][column], column = letter, column + 1
        return "\n".join("".join(rows[number]).rstrip() for number in sorted(rows))


@pytest.fixture
def viewer():
    ports = {"http/protobuf": servers.free_port(), "grpc": servers.free_port()}
    command = [servers.required("otel-tui"), "--host=127.0.0.1", "--disable-internal-metrics"]
    command += [f"--http={ports['http/protobuf']}", f"--grpc={ports['grpc']}"]
    keyboard, screen = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 100, 300, 0, 0))
    process = subprocess.Popen(
        [sys.executable, "-c", _OWNING_THE_TERMINAL, *command],
        stdin=screen,
        stdout=screen,
        stderr=screen,
        env={"TERM": "xterm", "LC_ALL": "C.UTF-8", "AUTH_TOKEN": TOKEN},
        start_new_session=True,
    )
    os.close(screen)
    try:
        (shown := Screen(keyboard)).showing("Traces")
        yield shown, ports
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_command_sends_its_trace_to_a_real_receiver(viewer, process, small, model, protocol):
    screen, ports = viewer
    model.script("metric-agent", calling("no_such_tool"), sound_finding)

    done = process(
        *small,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{ports[protocol]}",
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_EXPORTER_OTLP_HEADERS=f"Authorization=Bearer%20{TOKEN}",
    )

    assert (done.returncode, done.said) == (0, [])
    screen.showing("opsagent")
    os.write(screen.keyboard, b"\r")
    shown = screen.showing("report-agent")
    rows = re.findall(r"(?m)^ ││([ └]*)▼? ?((?:\[!\] )?(?:invoke_agent \S+|[a-z_]+))", shown)
    assert [name for _, name in rows].count("query") == json.loads(done.stdout)["usage"]["queries"]
    assert [(len(indent.rstrip()), name) for indent, name in rows if name != "query"] == [
        (0, "invoke_agent supervisor"),
        *((1, "plan"), (1, "invoke_agent metric-agent")),
        *((1, "plan"), (2, "chat")),
        (1, "invoke_agent metric-agent"),
        *((2, "chat"), (2, "[!] execute_tool"), (2, "chat")),
        *((1, "invoke_agent report-agent"), (2, "chat")),
    ]
    assert json.loads(done.stdout)["trace_id"] in shown
