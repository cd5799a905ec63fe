"""Measures whole processes, as a user would start them."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import venv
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


def run_opsagent(arguments: Sequence[str], other: Path | None = None) -> ProcessRun:
    """Run this checkout's code, or an `other` opsagent, with no settings and an empty home."""
    ignored = ("OPSAGENT_", "OPENAI_", "PYTHONPATH")
    env = {k: v for k, v in os.environ.items() if not k.startswith(ignored)}
    env |= {} if other else {"PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as home:
        return measure([str(other or OPSAGENT), *arguments], home, env | {"OPSAGENT_HOME": home})


def installed_commit(commit: str) -> Path:
    """Install a commit with its own pins under .tools, and return its `opsagent` command."""
    git = ["git", "-C", str(ROOT)]
    look_up = [*git, "rev-parse", "--short", f"{commit}^{{commit}}"]
    found = subprocess.run(look_up, capture_output=True, text=True)
    if found.returncode:
        sys.exit(f"This repository has no commit {commit}.")
    folder = ROOT / ".tools" / "commits" / found.stdout.strip()
    if not (folder / "bin" / "opsagent").exists():
        venv.create(folder, with_pip=True, symlinks=True)
        with tempfile.TemporaryDirectory() as source:
            subprocess.run([*git, "archive", "-o", f"{source}/tree.tar", commit], check=True)
            shutil.unpack_archive(f"{source}/tree.tar", source)
            pip = [folder / "bin" / "pip", "install", "-q", "-c", "constraints.txt", "."]
            subprocess.run(pip, cwd=source, check=True)
    return folder / "bin" / "opsagent"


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
