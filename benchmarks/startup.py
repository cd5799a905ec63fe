"""Wall time and peak memory of whole `opsagent` processes, against their budgets."""

import compileall
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import opsagent

RUNS = 15
DEMO = ["investigate", "why was order-service slow last night at 22:00?", "--demo"]
# Name, arguments, most seconds, most megabytes.
BUDGETS = [
    ("demo", DEMO, 1.5, 150),
    ("--help", ["--help"], 0.3, 150),
    ("investigate --help", ["investigate", "--help"], 0.3, 150),
]


def measure(arguments: list[str], home: str) -> tuple[float, float]:
    command = [Path(sysconfig.get_path("scripts"), "opsagent"), *arguments]
    quiet = subprocess.DEVNULL
    env = os.environ | {"OPSAGENT_HOME": home}
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=quiet, stderr=quiet, cwd=home, env=env)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"opsagent {' '.join(arguments)} failed")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> int:
    # An installed wheel is compiled; an editable install may not be.
    compileall.compile_dir(Path(opsagent.__file__).parent, quiet=1)
    missed = False
    with tempfile.TemporaryDirectory() as home:
        for name, arguments, most_seconds, most_megabytes in BUDGETS:
            times, peaks = zip(*(measure(arguments, home) for _ in range(RUNS)), strict=True)
            within = statistics.median(times) <= most_seconds and max(peaks) <= most_megabytes
            missed |= not within
            print(
                f"{name:19} median {statistics.median(times):.2f} s (slowest {max(times):.2f}, "
                f"budget {most_seconds})  peak {max(peaks):.0f} MB (budget {most_megabytes})  "
                + ("ok" if within else "OVER BUDGET")
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
