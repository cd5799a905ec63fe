import os
import subprocess
import sys

import pytest

from tests.support.otlp import receiving


@pytest.fixture
def receiver(home, monkeypatch):
    with receiving(monkeypatch) as receiver:
        yield receiver


@pytest.fixture
def small(telemetry):
    """The arguments of a command that investigates a small incident."""
    telemetry.service("api", error_ratio=0.2)
    return ["investigate", "what broke?", *map(str, telemetry.flags()), "--format", "json"]


@pytest.fixture
def process():
    """Runs the command, or a program, in a process of its own, to see how that ends."""

    def run(*words, code="from opsagent.cli.main import run; run()", **variables):
        command = [sys.executable, "-c", code, *words]
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, timeout=60
        )
        done.said = [line for line in done.stderr.splitlines() if "-agent: ok" not in line]
        return done

    return run
