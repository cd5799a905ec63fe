"""Investigates a loaded stack several times, and keeps all that the targets are judged by."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

import relay
from processes import Run, run_opsagent
from stack.loading import Stack
from stack.world import World
from traffic import Traffic, summarise

QUESTION = "why are requests slow?"


@dataclass
class Trial:
    world: World
    recorded: Run
    traffic: Traffic
    runs: list[Run] = field(default_factory=list)
    side_by_side: list[relay.Replay] = field(default_factory=list)
    one_at_a_time: list[relay.Replay] = field(default_factory=list)


def arguments(stack: Stack) -> list[str]:
    world = stack.world
    start, end = (datetime.fromtimestamp(t, UTC).isoformat() for t in (world.start, world.end))
    return [
        *("investigate", QUESTION, "--prometheus", stack.prometheus, "--loki", stack.loki),
        *("--start", start, "--end", end, "--tz", "UTC", "--no-model", "--format", "json"),
    ]


def investigate(stack: Stack, runs: int, replay: bool) -> Trial:
    """The recorded run is not timed, so it is the warm-up too."""
    recorded: dict[int, relay.Exchange] = {}
    with (
        relay.recording(stack.prometheus, recorded) as prometheus,
        relay.recording(stack.loki, recorded) as loki,
    ):
        first = run_opsagent(arguments(Stack(stack.world, prometheus, loki)))
    exchanges = list(recorded.values())
    trial = Trial(stack.world, first, summarise(exchanges))
    # Runs and replays take turns, so that a slow spell of the machine falls on both.
    for _ in range(runs):
        trial.runs.append(run_opsagent(arguments(stack)))
        if replay:
            trial.side_by_side.append(relay.replay_side_by_side(exchanges))
            trial.one_at_a_time.append(relay.replay_one_at_a_time(exchanges))
    return trial
