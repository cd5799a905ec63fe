"""Measures whole processes, as a user would start them."""

import compileall
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
OPSAGENT = str(Path(sysconfig.get_path("scripts"), "opsagent"))
DEMO = ["investigate", "why was order-service slow last night at 22:00?", "--demo"]


class ProcessRun(NamedTuple):
    seconds: float
    megabytes: float
    exit_code: int
    output: str
    errors: str


def measure(command: Sequence[str], folder: str | Path, env: Mapping[str, str]) -> ProcessRun:
    with tempfile.NamedTemporaryFile("r") as result:
        stopwatch = [sys.executable, "-IS", ROOT / "benchmarks" / "stopwatch.py", result.name]
        done = subprocess.run(
            [*stopwatch, *command],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"Could not start {command[0]}:\n{done.stderr}")
        seconds, megabytes, exit_code = result.read().split()
    return ProcessRun(float(seconds), float(megabytes), int(exit_code), done.stdout, done.stderr)


def run_opsagent(arguments: Sequence[str]) -> ProcessRun:
    """Run this checkout's code, with none of the user's settings and an empty home."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPSAGENT_", "OPENAI_"))}
    with tempfile.TemporaryDirectory() as home:
        env |= {"OPSAGENT_HOME": home, "PYTHONPATH": str(ROOT)}
        return measure([OPSAGENT, *arguments], home, env)


def compile_opsagent() -> None:
    # An installed wheel is compiled; an editable install may not be.
    for folder in ("opsagent", "plugins"):
        compileall.compile_dir(ROOT / folder, quiet=1)


def succeeded(run: ProcessRun, name: str) -> ProcessRun:
    if run.exit_code:
        sys.exit(f"{name} failed with exit code {run.exit_code}:\n{run.output}{run.errors}")
    return run


def median_seconds(runs: Sequence[ProcessRun]) -> float:
    return statistics.median(run.seconds for run in runs)


def peak_megabytes(runs: Sequence[ProcessRun]) -> float:
    return max(run.megabytes for run in runs)
