"""False alarms and planted faults in a fleet of 100 noisy services, on real Prometheus and Loki."""

import argparse
import itertools
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import requests
from fleet_data import END, MAX_HOURS, START, Fleet, FleetQuestion
from processes import ProcessRun, compile_opsagent, measure, run_opsagent
from stack import remote_write
from support import servers

QUESTION = "is anything wrong?"
SEEDS = (1, 2, 3)
HOURS_PER_FALSE_ALARM = 60
HEALTHY_PERCENT = 90
FOUND_PERCENT = 90
# Outcomes, in addition to the report's own verdicts.
FOUND = "found"
UNSURE = "inconclusive, right suspect"
MISSED = "missed"
FAILED = "no report"
_TIMEOUT_SECONDS = 300


class Urls(NamedTuple):
    prometheus: str
    loki: str


class FleetAnswer(NamedTuple):
    question: FleetQuestion
    verdict: str
    suspect: str | None
    summary: str

    @property
    def outcome(self) -> str:
        if self.question.service is None or self.verdict == FAILED:
            return self.verdict
        if self.suspect != self.question.service:
            return MISSED
        return {"incident": FOUND, "inconclusive": UNSURE}.get(self.verdict, MISSED)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, action="append", help="decides a fleet; repeatable (default: 1, 2, 3)")
    add("--hours", type=int, default=20, help="healthy hours a seed (default: %(default)s)")
    add("--command", help="the opsagent executable (default: this checkout's)")
    add("--jobs", type=int, default=1, help="questions asked at a time (default: %(default)s)")
    add("--serve", action="store_true", help="load one seed, print its URLs and questions, wait")
    options = parser.parse_args()
    if options.serve and len(options.seed or ()) > 1:
        parser.error("--serve takes one seed")
    options.seed = list(dict.fromkeys(options.seed or SEEDS))
    if not 1 <= options.hours <= MAX_HOURS:
        parser.error(f"--hours must be from 1 to {MAX_HOURS}")
    if options.jobs < 1 or min(options.seed) < 0:
        parser.error("--jobs must be positive, and --seed not negative")
    if options.command:
        if not (path := shutil.which(options.command)):
            parser.error(f"--command: {options.command} is not an executable")
        # It is run from another folder.
        options.command = str(Path(path).absolute())
    return options


@contextmanager
def loaded(fleet: Fleet) -> Iterator[Urls]:
    if missing := [name for name in ("prometheus", "loki") if not servers.find(name)]:
        sys.exit(f"Not on PATH or in .tools/bin: {', '.join(missing)}. See docs/development.md.")
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as metrics_folder,
        tempfile.TemporaryDirectory() as logs_folder,
        servers.receiver(Path(metrics_folder), "prometheus") as prometheus,
        servers.loki(Path(logs_folder)) as loki,
    ):
        samples, lines = load_metrics(prometheus, fleet), load_logs(loki, fleet)
        print(
            f"Seed {fleet.seed}: {len(fleet.services)} services, {samples:,} samples and "
            f"{lines:,} log lines, loaded in {time.monotonic() - started:.0f} s",
            file=sys.stderr,
        )
        yield Urls(prometheus, loki)


def load_metrics(url: str, fleet: Fleet) -> int:
    samples = 0
    for service in fleet.services:
        series = list(service.series())
        samples += len(series) * len(service.times)
        for body in remote_write.bodies(service.times, series):
            requests.post(
                f"{url}/api/v1/write", body, headers=remote_write.HEADERS, timeout=_TIMEOUT_SECONDS
            ).raise_for_status()
    return samples


def load_logs(url: str, fleet: Fleet) -> int:
    sent = 0
    for service in fleet.services:
        lines = list(service.lines())
        sent += len(lines)
        servers.push(url, lines)
    # A Loki that dropped lines would make the fleet look calmer than it is.
    query = {"query": f'sum(count_over_time({{app=~".+"}}[{END - START}s]))', "time": str(END)}
    answer = requests.get(f"{url}/loki/api/v1/query", query, timeout=_TIMEOUT_SECONDS)
    answer.raise_for_status()
    held = sum(int(result["value"][1]) for result in answer.json()["data"]["result"])
    if held != sent:
        sys.exit(f"Loki holds {held:,} lines, not {sent:,}.")
    return sent


def stamp(instant: int) -> str:
    return datetime.fromtimestamp(instant, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def run(command: str | None, arguments: Sequence[str]) -> ProcessRun:
    if command is None:
        return run_opsagent(arguments)
    # run_opsagent sets PYTHONPATH, which would make another installation import this checkout.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPSAGENT_", "OPENAI_"))}
    with tempfile.TemporaryDirectory() as home:
        return measure([command, *arguments], home, env | {"OPSAGENT_HOME": home})


def investigate(command: str | None, urls: Urls, question: FleetQuestion) -> FleetAnswer:
    arguments = [
        *("investigate", QUESTION, "--prometheus", urls.prometheus, "--loki", urls.loki),
        *("--since", "1h", "--now", stamp(question.now), "--tz", "UTC"),
        *("--no-model", "--no-save", "--format", "json"),
    ]
    done = run(command, arguments)
    try:
        report = json.loads(done.output)
    except json.JSONDecodeError:
        reason = done.errors.strip()[-300:]
        return FleetAnswer(question, FAILED, None, f"exit code {done.exit_code}: {reason}")
    suspect = report["suspects"][0]["service"] if report["suspects"] else None
    summary = report["summary"] + (" (degraded)" if report["degraded"] else "")
    return FleetAnswer(question, report["verdict"], suspect, summary)


def questions_for(fleet: Fleet, hours: int) -> list[FleetQuestion]:
    return [*fleet.healthy_hours(hours), *fleet.faulty_hours]


def serve(fleet: Fleet, hours: int) -> None:
    with loaded(fleet) as urls, suppress(KeyboardInterrupt):
        print(f"Prometheus: {urls.prometheus}\nLoki: {urls.loki}")
        for question in questions_for(fleet, hours):
            print(json.dumps(question._asdict() | {"now": stamp(question.now)}))
        signal.pause()


def run_fleet(fleet: Fleet, options: argparse.Namespace) -> Iterator[FleetAnswer]:
    with loaded(fleet) as urls, ThreadPoolExecutor(options.jobs) as pool:
        questions = questions_for(fleet, options.hours)
        for answer in pool.map(partial(investigate, options.command, urls), questions):
            if answer.outcome not in ("healthy", FOUND):
                print_miss(fleet.seed, answer)
            yield answer


def print_miss(seed: int, answer: FleetAnswer) -> None:
    question = answer.question
    truth = f"{question.service}, {question.fault}" if question.service else "healthy hour"
    suspect = f", first suspect {answer.suspect}" if answer.suspect else ""
    print(f"seed {seed}, {stamp(question.now)}, {truth}: {answer.verdict}{suspect}")
    print(f"    {answer.summary}")


def print_counts(answers: Sequence[FleetAnswer]) -> bool:
    """Print the outcomes and the targets. Return whether a target was missed."""
    healthy = Counter(answer.outcome for answer in answers if answer.question.service is None)
    faulty = [answer for answer in answers if answer.question.service]
    faults = Counter(answer.outcome for answer in faulty)
    print(f"\n{healthy.total()} healthy hours")
    for outcome in ("healthy", "inconclusive", "incident"):
        print(f"  {healthy[outcome]:3} {outcome}")
    print(f"{faults.total()} planted faults")
    for outcome in (FOUND, UNSURE, MISSED):
        print(f"  {faults[outcome]:3} {outcome}")
    print("Found, by fault")
    found = Counter(answer.question.fault for answer in faulty if answer.outcome == FOUND)
    for fault, planted in sorted(Counter(str(answer.question.fault) for answer in faulty).items()):
        print(f"  {found[fault]:3} of {planted}  {fault}")
    max_alarms = math.ceil(healthy.total() / HOURS_PER_FALSE_ALARM)
    min_healthy = math.ceil(healthy.total() * HEALTHY_PERCENT / 100)
    min_found = math.ceil(faults.total() * FOUND_PERCENT / 100)
    failed = healthy[FAILED] + faults[FAILED]
    targets = {
        f"healthy hours called incident: {healthy['incident']}, at most {max_alarms}": (
            healthy["incident"] <= max_alarms
        ),
        f"healthy hours called healthy: {healthy['healthy']}, at least {min_healthy}": (
            healthy["healthy"] >= min_healthy
        ),
        f"planted faults found: {faults[FOUND]}, at least {min_found}": faults[FOUND] >= min_found,
        f"runs without a report: {failed}, at most 0": not failed,
    }
    print("Targets")
    for text, met in targets.items():
        print(f"  {'met' if met else 'MISSED':7}{text}")
    return not all(targets.values())


def main() -> int:
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    # A kill must stop the servers too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.serve:
        serve(Fleet(options.seed[0]), options.hours)
        return 0
    if not options.command:
        compile_opsagent()
    trials = (run_fleet(Fleet(seed), options) for seed in options.seed)
    return int(print_counts(list(itertools.chain.from_iterable(trials))))


if __name__ == "__main__":
    sys.exit(main())
