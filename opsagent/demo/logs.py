"""What the services log: their routine, a scenario's own lines, and complaints about callees."""

from collections.abc import Callable, Iterator

import numpy as np

from opsagent.demo.flow import Flow
from opsagent.demo.journal import LogStatement, SimulatedLogs
from opsagent.demo.script import Effect, ScenarioLine
from opsagent.demo.topology import ServiceRole, SimulatedService
from opsagent.demo.world import World
from opsagent.domain.signals import Floats
from opsagent.util.units import MINUTE, Span

_BOUNCE = "Could not deliver receipt {id} to customer{id}@example.com: 550 mailbox unavailable"
_CACHE_MISS = "Price cache miss for product {id}, reading from the database"
_ROUTINE = {
    "notification-service": ScenarioLine(4, "ERROR", "shop.mail.Sender", _BOUNCE),
    "catalog-service": ScenarioLine(2, "WARN", "shop.catalog.Prices", _CACHE_MISS),
}
_GRUMBLE = ScenarioLine(
    1.5, "WARN", "shop.web.Errors", "Client closed request {id} before the response"
)
_CHECKPOINT = ScenarioLine(0.2, "LOG", "", "checkpoint complete: wrote {id} buffers")
_NO_WORKER = ScenarioLine(
    240, "ERROR", "shop.gateway.Workers", "Request {id} rejected: all workers busy"
)
_MAX_COMPLAINTS_A_MINUTE = 150  # the logger drops the rest
_QUARTERS = np.arange(0, MINUTE, MINUTE / 4)

Strength = Callable[[Floats], Floats]


def journal(world: World, kept: Span) -> SimulatedLogs:
    return SimulatedLogs("demo logs", list(_statements(world)), kept, world.uniform)


def _statements(world: World) -> Iterator[LogStatement]:
    topology, scenario = world.topology, world.scenario
    for service in topology.monitored:
        yield from _routine(world, service)
    for effect in scenario.effects:
        if topology.named[effect.service].monitored:
            yield from _scripted(world, effect)
    if not scenario.cascades:
        return
    for name in sorted(topology.upstream(effect.service for effect in scenario.effects)):
        for caller in topology.callers[name]:
            yield from _complaints(world, caller, topology.named[name])
    front = topology.services[0].name
    yield _statement(front, _NO_WORKER, lambda t: np.minimum(world.flow(t).shed(front) * 30, 1))


def _statement(service: str, line: ScenarioLine, strength: Strength) -> LogStatement:
    def per_minute(minutes: Floats) -> Floats:
        moments = np.add.outer(minutes, _QUARTERS)
        mean = strength(moments.ravel()).reshape(moments.shape).mean(axis=1)
        return np.asarray(line.per_minute * mean)

    return LogStatement(service, line.level, line.logger, line.message, per_minute)


def _routine(world: World, service: SimulatedService) -> Iterator[LogStatement]:
    name = service.name

    def usual(line: ScenarioLine) -> LogStatement:
        def per_minute(minutes: Floats) -> Floats:
            flow = world.flow(minutes)
            busy = world.busyness(minutes) * (1 + flow.load(name)) * (1 - flow.down(name))
            return line.per_minute * busy

        return LogStatement(name, line.level, line.logger, line.message, per_minute)

    if service.role is ServiceRole.DATABASE:
        yield usual(_CHECKPOINT)
    if service.role is ServiceRole.APPLICATION:
        served = f"GET {service.route}/{{id}} 200 in {{took}}ms"
        sampled = min(6, service.requests_per_second * MINUTE)
        yield usual(ScenarioLine(sampled, "INFO", "shop.AccessLog", served))
    if name in _ROUTINE:
        yield usual(_ROUTINE[name])
    elif name.endswith("-proxy"):
        yield usual(_GRUMBLE)


def _scripted(world: World, effect: Effect) -> Iterator[LogStatement]:
    for line in effect.lines:
        yield _statement(effect.service, line, lambda t: effect.shape(t - world.fault_start))


def _complaints(
    world: World, caller: SimulatedService, callee: SimulatedService
) -> Iterator[LogStatement]:
    name = callee.name
    calls = caller.requests_per_second * world.topology.reach(caller, name) * MINUTE

    def complaint(message: str, share: Callable[[Flow], Floats]) -> LogStatement:
        def lines(times: Floats) -> Floats:
            flow = world.flow(times)
            written = calls * share(flow) * (1 - flow.down(caller.name))
            return np.minimum(written, _MAX_COMPLAINTS_A_MINUTE)

        return _statement(caller.name, ScenarioLine(1, "ERROR", "shop.web.Errors", message), lines)

    if callee.role is ServiceRole.DATABASE:
        yield complaint(
            f"Query on jdbc:postgresql://{name}:5432/shop failed for request {{id}}\n"
            "org.postgresql.util.PSQLException: An I/O error occurred while sending to the "
            "backend.\nCaused by: java.net.SocketTimeoutException: Read timed out",
            lambda flow: flow.late(name) + flow.failing(name),
        )
        return
    request = f'GET request for "http://{name}:8080{callee.route}/{{id}}"'
    yield complaint(f"I/O error on {request}: Read timed out", lambda flow: flow.late(name))
    yield complaint(f"I/O error on {request}: Connection refused", lambda flow: flow.down(name))
    yield complaint(
        f"500 Internal Server Error on {request}", lambda flow: flow.failing(name) - flow.down(name)
    )
