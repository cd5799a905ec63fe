"""Offers the simulation through the same protocols as any other source."""

import math
from collections.abc import Callable
from datetime import datetime, time, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from opsagent.demo import logs, metrics
from opsagent.demo.alerts import ShopAlerts
from opsagent.demo.simulation import Simulation
from opsagent.demo.world import FAULT_HOUR, FAULT_MINUTE, World
from opsagent.domain.evidence import Call
from opsagent.sources.in_memory import MAX_POINTS, Column, TableMetrics
from opsagent.sources.protocols import Feeds, Sources
from opsagent.util.units import DAY, MINUTE, Span, round_step

SCRAPE_SECONDS = 15
_RETENTION_SECONDS = 4 * DAY


def world_of_last_night(now: float, zone: ZoneInfo, seed: int = 1) -> World:
    yesterday = datetime.fromtimestamp(now, zone).date() - timedelta(days=1)
    return World(
        datetime.combine(yesterday, time(FAULT_HOUR, FAULT_MINUTE), zone).timestamp(), seed
    )


def open_shop(
    now: float,
    zone: ZoneInfo,
    seed: int = 1,
    feeds: Callable[[Simulation], Feeds] = lambda shop: {},
) -> Sources:
    return open_world(world_of_last_night(now, zone, seed), now, feeds)


def open_world(world: World, now: float, feeds: Callable[[Simulation], Feeds]) -> Sources:
    names = {service.name for service in world.topology.monitored}
    calls = (Call(one.name, callee) for one in world.topology.monitored for callee in one.calls)
    known = frozenset(call for call in calls if call.callee in names)
    kept = Span((now - _RETENTION_SECONDS) // MINUTE * MINUTE, now)

    def services(span: Span) -> set[str]:
        return set(names) if span.overlaps(kept) else set()

    @lru_cache(4)  # the alerting rules read what the overview did
    def columns(span: Span) -> list[Column]:
        span = span.within(kept)
        step = round_step(max(SCRAPE_SECONDS, span.seconds / MAX_POINTS))
        times = step * np.arange(math.ceil(span.start / step), span.end // step + 1, dtype=float)
        return list(metrics.metric_columns(world, times)) if len(times) else []

    return Sources(
        metrics=TableMetrics("demo metrics", columns, services),
        logs=logs.journal(world, kept),
        feeds=feeds(Simulation(world, kept)),
        calls=known if world.scenario.call_graph else frozenset(),
        alerts=ShopAlerts(columns),
        simulated=True,
    )
