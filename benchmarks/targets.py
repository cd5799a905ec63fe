"""What each size of stack must achieve."""

import json
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from processes import ProcessRun, median_seconds, peak_megabytes
from relay import MAX_PARALLEL
from stack.world import HOUR, StackWorld
from traffic import max_points
from trial import Trial

MAX_POINTS = 241  # what a query to Prometheus aims for, with both ends


class TargetCheck(NamedTuple):
    name: str
    measured: str
    target: str = ""
    # None for a figure that has no target.
    met: bool | None = None


def of_base(trial: Trial) -> Iterator[TargetCheck]:
    seconds = median_seconds(trial.runs)
    together = median(replay.seconds for replay in trial.side_by_side)
    singly = median(replay.seconds for replay in trial.one_at_a_time)
    failures = sum(replay.failures for replay in trial.side_by_side + trial.one_at_a_time)
    lines, stored = trial.traffic.lines, trial.world.size.log_lines
    yield _finds_the_fault(trial)
    yield _at_most("median time", seconds, 5, "{:.2f} s")
    yield _at_most("peak memory", peak_megabytes(trial.runs), 200, "{:.0f} MB")
    yield TargetCheck(f"replay, {MAX_PARALLEL} at a time per server", f"{together:.2f} s")
    yield TargetCheck("replay, one at a time", f"{singly:.2f} s")
    yield _at_most("queries that failed on replay", failures, 0)
    allowed = 0.7 + 1.15 * min(together, singly)
    yield _at_most("time, against 0.7 s + 1.15 × replay", seconds, allowed, "{:.2f} s")
    yield TargetCheck("median time with --service", f"{median_seconds(trial.gates):.2f} s")
    for name, runs in (("before the fault", trial.calm), ("and with --service", trial.calm_gates)):
        verdicts = sorted({json.loads(run.output)["verdict"] for run in runs})
        measured = f"{median_seconds(runs):.2f} s, {' or '.join(verdicts)}"
        yield TargetCheck(name, measured, "no incident", "incident" not in verdicts)
    yield from _against_the_other(trial, 1.5)
    if trial.beside:
        yield _times_as_quick("with --service, against its whole run", trial.gates, trial, 3)
    share = lines / stored
    yield TargetCheck("lines fetched", f"{lines:,} ({share:.2%})", "under 2%", share < 0.02)
    yield TargetCheck("queries", str(trial.traffic.queries))


def of_many_services(trial: Trial, base: Trial) -> Iterator[TargetCheck]:
    yield _finds_the_fault(trial)
    yield _at_most("queries", trial.traffic.queries, 2 * base.traffic.queries)
    yield _at_most("peak memory", peak_megabytes(trial.runs), 400, "{:.0f} MB")
    yield TargetCheck("median time", f"{median_seconds(trial.runs):.2f} s")
    yield from _against_the_other(trial, 2)
    yield TargetCheck("lines fetched", f"{trial.traffic.lines:,}")


def of_long_window(trial: Trial, base: Trial) -> Iterator[TargetCheck]:
    """Check a long window: coarse queries, and short fine looks that hold the onset."""
    yield _finds_the_fault(trial)
    onset, longest = trial.world.onset, 4 * HOUR
    for server in ("Prometheus", "Loki"):
        allowed = max_points(r for r in base.traffic.ranges if r.server == server)
        ranges = [r for r in trial.traffic.ranges if r.server == server]
        fine = [r for r in ranges if r.start <= onset <= r.end and r.end - r.start <= longest]
        coarse = [r for r in ranges if r not in fine]
        yield _at_most(f"{server}: points per series", max_points(coarse), allowed)
        # One each for the onset, the chart and the breakdown.
        yield _at_most(f"{server}: fine looks", len({r.step for r in fine}), 3)
        yield _at_most(f"{server}: points in a fine look", max_points(fine), MAX_POINTS)
    yield TargetCheck("median time", f"{median_seconds(trial.runs):.2f} s")
    yield from _against_the_other(trial, 3)
    yield TargetCheck("peak memory", f"{peak_megabytes(trial.runs):.0f} MB")
    yield TargetCheck("queries", str(trial.traffic.queries))


def _against_the_other(trial: Trial, wanted: float) -> Iterator[TargetCheck]:
    if trial.beside:
        found = sum(not _mistake(run, trial.world) for run in trial.beside)
        yield TargetCheck(
            "the other commit finds the fault", f"{found} of {len(trial.beside)} runs"
        )
        yield TargetCheck("the other commit's median time", f"{median_seconds(trial.beside):.2f} s")
        yield _times_as_quick("speed, against the other commit", trial.runs, trial, wanted)


def _times_as_quick(name: str, runs: list[ProcessRun], trial: Trial, wanted: float) -> TargetCheck:
    ratio = median_seconds(trial.beside) / median_seconds(runs)
    return TargetCheck(name, f"{ratio:.2f}×", f"at least {wanted}×", ratio >= wanted)


def _at_most(name: str, measured: float, limit: float, style: str = "{}") -> TargetCheck:
    target = f"at most {style.format(limit)}"
    return TargetCheck(name, style.format(measured), target, measured <= limit)


def _finds_the_fault(trial: Trial) -> TargetCheck:
    runs = [trial.recorded, *trial.runs, *trial.gates]
    mistakes = [mistake for run in runs if (mistake := _mistake(run, trial.world))]
    measured = f"{len(runs) - len(mistakes)} of {len(runs)} runs"
    target = f"all; one had {mistakes[0]}" if mistakes else "all"
    return TargetCheck("finds the planted fault", measured, target, not mistakes)


def _mistake(run: ProcessRun, world: StackWorld) -> str | None:
    if run.exit_code:
        return f"exit code {run.exit_code}: {run.errors.strip()[-200:]!r}"
    report, faulty = json.loads(run.output), world.faulty.name
    if report["degraded"]:
        return f"a degraded report: {[gap['text'] for gap in report['gaps']]}"
    if report["verdict"] != "incident":
        return f"the verdict {report['verdict']}"
    blamed = [(suspect["service"], suspect["kind"]) for suspect in report["suspects"][:1]]
    if blamed != [(faulty, "connection-pool")]:
        return f"the suspect {blamed}"
    # The metrics alone reveal the cause, so check that the logs were read too.
    abnormal = [fact for fact in report["evidence"] if fact["abnormal"]]
    agents = {fact["agent"] for fact in abnormal if fact["service"] == faulty}
    if silent := {"metric-agent", "log-agent"} - agents:
        return f"no evidence from {', '.join(sorted(silent))}"
    return None
