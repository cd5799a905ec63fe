"""Wall time and peak memory of whole `opsagent` processes, against their budgets."""

import sys

from processes import (
    DEMO,
    compile_opsagent,
    median_seconds,
    peak_megabytes,
    run_opsagent,
    succeeded,
)

RUNS = 15
# Name, arguments, maximum seconds, maximum megabytes.
BUDGETS = [
    ("demo", DEMO, 1.5, 150),
    ("--help", ["--help"], 0.3, 150),
    ("investigate --help", ["investigate", "--help"], 0.3, 150),
]


def main() -> int:
    compile_opsagent()
    missed = False
    for name, arguments, max_seconds, max_megabytes in BUDGETS:
        runs = [succeeded(run_opsagent(arguments), name) for _ in range(RUNS)]
        seconds, megabytes = median_seconds(runs), peak_megabytes(runs)
        slowest = max(run.seconds for run in runs)
        within = seconds <= max_seconds and megabytes <= max_megabytes
        missed |= not within
        print(
            f"{name:19} median {seconds:.2f} s (slowest {slowest:.2f}, "
            f"budget {max_seconds})  peak {megabytes:.0f} MB (budget {max_megabytes})  "
            + ("ok" if within else "OVER BUDGET")
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
