"""The workers that are installed. Built-in ones register as any other package's would."""

from collections.abc import Iterable
from importlib.metadata import entry_points

from opsagent.agents.worker import Worker
from opsagent.domain.errors import UsageError
from opsagent.sources.protocols import Sources

GROUP = "opsagent.workers"


class Registry:
    def __init__(self, workers: Iterable[Worker]) -> None:
        self.available: dict[str, Worker] = {}
        self.unavailable: dict[str, str] = {}
        for worker in workers:
            if reason := worker.unavailable():
                self.unavailable[worker.id] = reason
            else:
                self.available[worker.id] = worker


def installed_workers(sources: Sources) -> Registry:
    if not (points := entry_points(group=GROUP)):
        raise UsageError("No workers are registered.", "Install opsagent with pip, pipx or uv.")
    return Registry(point.load()(sources) for point in sorted(points, key=lambda p: p.name))
