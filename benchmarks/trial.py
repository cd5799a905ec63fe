"""Investigates a loaded stack several times, and keeps the measurements for the targets."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import relay
from processes import ProcessRun, run_opsagent
from stack.loading import LoadedStack
from stack.world import StackWorld
from traffic import Traffic, summarise

QUESTION = "why are requests slow?"


@dataclass
class Trial:
    world: StackWorld
    recorded: ProcessRun
    traffic: Traffic
    runs: list[ProcessRun] = field(default_factory=list)
    side_by_side: list[relay.ReplayResult] = field(default_factory=list)
    one_at_a_time: list[relay.ReplayResult] = field(default_factory=list)
    gates: list[ProcessRun] = field(default_factory=list)  # with --service
    calm: list[ProcessRun] = field(default_factory=list)  # of the time before the fault
    calm_gates: list[ProcessRun] = field(default_factory=list)
    beside: list[ProcessRun] = field(default_factory=list)  # of another commit


def arguments(stack: LoadedStack) -> list[str]:
    world = stack.world
    start, end = (datetime.fromtimestamp(t, UTC).isoformat() for t in (world.start, world.end))
    return [
        *("investigate", QUESTION, "--prometheus", stack.prometheus, "--loki", stack.loki),
        *("--start", start, "--end", end, "--tz", "UTC", "--no-model", "--format", "json"),
    ]


def investigate(stack: LoadedStack, runs: int, is_base: bool, other: Path | None) -> Trial:
    """Record one untimed run, which is also the warm-up, then time `runs` more."""
    recorded: dict[int, relay.RelayedExchange] = {}
    with (
        relay.recording(stack.prometheus, recorded) as prometheus,
        relay.recording(stack.loki, recorded) as loki,
    ):
        first = run_opsagent(arguments(LoadedStack(stack.world, prometheus, loki)))
    exchanges = list(recorded.values())
    trial = Trial(stack.world, first, summarise(exchanges))
    if other and runs:
        run_opsagent(arguments(stack), other)
    # Everything that is compared takes turns, so that a busy machine slows all alike.
    for _ in range(runs):
        trial.runs.append(run_opsagent(arguments(stack)))
        if other:
            trial.beside.append(run_opsagent(arguments(stack), other))
        if is_base:
            gate = ["--service", stack.world.faulty.name]
            trial.gates.append(run_opsagent([*arguments(stack), *gate]))
            before = ["--end", datetime.fromtimestamp(stack.world.onset - 300, UTC).isoformat()]
            trial.calm.append(run_opsagent([*arguments(stack), *before]))
            trial.calm_gates.append(run_opsagent([*arguments(stack), *before, *gate]))
            trial.side_by_side.append(relay.replay_side_by_side(exchanges))
            trial.one_at_a_time.append(relay.replay_one_at_a_time(exchanges))
    return trial
