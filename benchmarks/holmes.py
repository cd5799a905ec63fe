"""Compares the whole demo with HolmesGPT's best case: one question to an instant model."""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import instant_model
from instant_model import InstantModel
from processes import (
    DEMO,
    ROOT,
    ProcessRun,
    compile_opsagent,
    measure,
    median_seconds,
    peak_megabytes,
    run_opsagent,
    succeeded,
)

MIN_RATIO = 10
REQUIREMENT = "holmesgpt==0.45.0"
QUESTION = DEMO[1]
# HolmesGPT's to-do list, which has no start-up check.
KEPT_TOOLSET = "core_investigation"
LIST_TOOLSETS = """
from holmes.plugins.toolsets import load_builtin_toolsets
print(*(toolset.name for toolset in load_builtin_toolsets()))
"""
PRINT_VERSION = "from importlib.metadata import version; print(version('holmesgpt'))"


class Holmes:
    """Runs HolmesGPT, confined to a temporary home and the stand-in model."""

    def __init__(self, executable: Path, home: Path, model: InstantModel) -> None:
        self._executable, self._home, self._model = executable, home, model
        self._env = {
            "HOME": str(home),
            "TMPDIR": str(home),
            # No programs here, so no kubectl, docker or cloud client can be started.
            "PATH": str(home),
            "LANG": "C.UTF-8",
            "OPENAI_API_KEY": "stand-in",
            "OPENAI_API_BASE": f"{model.address}/v1",
            # A request for any other host ends at the stand-in, and fails the benchmark.
            "HTTP_PROXY": model.address,
            "HTTPS_PROXY": model.address,
            "NO_PROXY": "127.0.0.1",
            "ENABLE_TELEMETRY": "false",
            "ROBUSTA_AI": "false",
            "AWS_EC2_METADATA_DISABLED": "true",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
            # Or litellm would look for a .env file in every folder above its own.
            "LITELLM_MODE": "PRODUCTION",
        }

    def version(self) -> str:
        return self._python(PRINT_VERSION)

    def switch_off_toolsets(self) -> int:
        """Disable the toolsets, whose start-up checks look for clusters, clouds and Docker."""
        names = set(self._python(LIST_TOOLSETS).split()) - {KEPT_TOOLSET}
        config = self._home / ".holmes" / "config.yaml"
        config.parent.mkdir(exist_ok=True)
        config.write_text(json.dumps({"toolsets": {name: {"enabled": False} for name in names}}))
        return len(names)

    def ask(self) -> ProcessRun:
        model = self._model
        model.prompts.clear()
        # Only the interactive mode checks for a newer version.
        run = self._run(
            str(self._executable), "ask", QUESTION, "--model=gpt-4o", "--no-interactive"
        )
        if [QUESTION in prompt for prompt in model.prompts] != [True]:
            sys.exit(f"HolmesGPT did not put the question exactly once:\n{run.output}{run.errors}")
        if model.answer not in run.output:
            sys.exit(f"HolmesGPT did not print the stand-in's answer:\n{run.output}{run.errors}")
        return run

    def _python(self, code: str) -> str:
        python = self._executable.with_name("python")
        return self._run(str(python), "-c", code).output.splitlines()[-1]

    def _run(self, *command: str) -> ProcessRun:
        run = measure(command, self._home, self._env)
        if self._model.strays:
            sys.exit(f"HolmesGPT asked for more than the model: {self._model.strays}")
        return succeeded(run, "HolmesGPT")


def installed() -> Path:
    folder = ROOT / ".tools" / "holmes"
    executable = folder / "bin" / "holmes"
    if not executable.exists():
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([folder / "bin" / "pip", "install", "-q", REQUIREMENT], check=True)
    return executable


def demo() -> ProcessRun:
    run = succeeded(run_opsagent(DEMO), "The demo")
    if "connection" not in run.output.lower():
        sys.exit(f"The demo did not find its exhausted connection pool:\n{run.output}")
    return run


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--holmes", type=Path, help="a venv's `holmes` (default: install one under .tools)")
    add("--runs", type=int, default=5, help="timed runs of each (default: %(default)s)")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be positive")
    if options.holmes and not options.holmes.is_file():
        parser.error(f"{options.holmes} is not a file")
    return options


def main() -> int:
    options = parse_options()
    executable = (options.holmes or installed()).resolve()
    compile_opsagent()
    with tempfile.TemporaryDirectory() as home, instant_model.serving() as model:
        holmes = Holmes(executable, Path(home), model)
        switched_off = holmes.switch_off_toolsets()
        # The first pair is not counted: it fills the caches and compiles what pip did not.
        _, *pairs = [(holmes.ask(), demo()) for _ in range(1 + options.runs)]
        holmes_version = holmes.version()
    theirs, ours = zip(*pairs, strict=True)
    our_version = succeeded(run_opsagent(["--version"]), "opsagent").output.strip()
    for name, runs in (
        (f"HolmesGPT {holmes_version}, one question", theirs),
        (f"{our_version}, the whole demo", ours),
    ):
        times = [run.seconds for run in runs]
        print(
            f"{name:32} median {median_seconds(runs):.2f} s ({min(times):.2f} to {max(times):.2f})"
            f"  peak {peak_megabytes(runs):.0f} MB"
        )
    print(f"HolmesGPT ran with {switched_off} toolsets switched off, which only makes it quicker.")
    ratio = median_seconds(theirs) / median_seconds(ours)
    met = ratio >= MIN_RATIO
    print(
        f"The demo is {ratio:.1f}× as quick (at least {MIN_RATIO}×): {'met' if met else 'MISSED'}"
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
