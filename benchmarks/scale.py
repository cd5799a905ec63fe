"""Time, memory and queries of whole investigations on real Prometheus and Loki, against targets."""

import argparse
import shlex
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import targets
from processes import OPSAGENT, ROOT, compile_opsagent, installed_commit
from stack.loading import loaded
from stack.world import Size, StackWorld
from trial import Trial, arguments, investigate

BASE = "50-services"
ROWS = {
    BASE: Size(services=50, series=20_000, log_lines=1_000_000, window_hours=2),
    "600-services": Size(services=600, series=200_000, log_lines=1_000_000, window_hours=2),
    "24-hours": Size(services=50, series=20_000, log_lines=1_000_000, window_hours=24),
}
COMPARED_WITH_BASE = {"600-services": targets.of_many_services, "24-hours": targets.of_long_window}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--row", choices=ROWS, action="append", help="only this row; repeatable")
    add("--serve", choices=ROWS, help="load this row's stack, print the command, and wait")
    add("--beside", metavar="COMMIT", help="also time this commit, in turn, on the same servers")
    add("--runs", type=int, default=5, help="timed runs a row (default: %(default)s)")
    add(
        "--seed", type=int, default=1, help="decides the stack and its fault (default: %(default)s)"
    )
    add("--scrape", type=int, default=15, help="seconds between samples (default: %(default)s)")
    options = parser.parse_args()
    if min(options.runs, options.scrape) < 1 or options.seed < 0:
        parser.error("--runs and --scrape must be positive, and --seed not negative")
    return options


def world_of(row: str, options: argparse.Namespace) -> StackWorld:
    return StackWorld(replace(ROWS[row], scrape_seconds=options.scrape), options.seed)


def serve(world: StackWorld) -> None:
    with loaded(world) as stack, suppress(KeyboardInterrupt):
        print(f"Prometheus: {stack.prometheus}\nLoki: {stack.loki}")
        print(shlex.join(["env", f"PYTHONPATH={ROOT}", OPSAGENT, *arguments(stack)]))
        print("Ctrl-C stops the servers.")
        signal.pause()


def run_trial(row: str, options: argparse.Namespace, runs: int) -> Trial:
    other = installed_commit(options.beside) if options.beside else None
    with loaded(world_of(row, options)) as stack:
        return investigate(stack, runs, row == BASE, other)


def print_table(checks: Iterable[targets.TargetCheck]) -> bool:
    """Print the checks. Return whether a target was missed."""
    missed = False
    for check in checks:
        outcome = {True: "met", False: "MISSED", None: ""}[check.met]
        print(f"  {outcome:7}{check.name:42}{check.measured:18}{check.target}".rstrip())
        missed |= check.met is False
    print()
    return missed


def main() -> int:
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    # A kill must stop the servers too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    compile_opsagent()
    if options.serve:
        serve(world_of(options.serve, options))
        return 0
    rows = options.row or list(ROWS)
    # The other rows' targets are relative to the base's queries, so it is always recorded.
    base = run_trial(BASE, options, options.runs if BASE in rows else 0)
    missed = print_table(targets.of_base(base) if BASE in rows else ())
    for row, checks in COMPARED_WITH_BASE.items():
        if row in rows:
            missed |= print_table(checks(run_trial(row, options, options.runs), base))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
