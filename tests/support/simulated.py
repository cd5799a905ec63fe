"""Asks the real supervisor about a simulated world."""

import zlib
from dataclasses import dataclass, replace
from datetime import datetime
from zoneinfo import ZoneInfo

from opsagent.agents.registry import load_plugins
from opsagent.app.runtime import build_supervisor
from opsagent.demo.scenarios import SCENARIOS
from opsagent.demo.shop import open_world, world_of_last_night
from opsagent.masking import Masker
from opsagent.settings.schema import Settings
from opsagent.supervisor.scope import Request
from tests.support.telemetry import DEMO_NOW

NOW, ZONE = datetime.fromisoformat(DEMO_NOW).timestamp(), ZoneInfo("Europe/Berlin")
LAST_NIGHT = world_of_last_night(NOW, ZONE)
FAULT = LAST_NIGHT.fault_start
SIZES, NOISE_LEVELS = (8, 20, 60), (1, 2.5)
WITHOUT = {
    "": {},
    "no-traces": {"traces": False},
    "no-graph": {"traces": False, "call_graph": False},
}


@dataclass(frozen=True)
class Setting:
    size: int
    noisiness: float
    round: int = 0

    def __str__(self):
        return f"size{self.size}-noise{self.noisiness}-round{self.round}"

    def world(self, name):
        """Return the world of the scenario `name`, which may end in /no-traces or /no-graph."""
        scenario, _, variant = name.partition("/")
        return replace(
            LAST_NIGHT,
            seed=zlib.crc32(f"{name} {self}".encode()),
            scenario=replace(SCENARIOS[scenario], **WITHOUT[variant]),
            size=self.size,
            noisiness=self.noisiness,
        )

    def ask(self, name, question="what went wrong last night at 22:00?", services=()):
        plugins = load_plugins()
        sources = open_world(
            self.world(name), NOW, lambda shop: plugins.feeds(lambda agent: agent.demo_feeds(shop))
        )
        supervisor = build_supervisor(Settings(), sources, Masker(), plugins)
        report = supervisor.investigate(Request(question, NOW, ZONE, services))
        assert not report.degraded, report.gaps
        return report


def blamed(report, *services, kinds=None, onset=FAULT, within=120):
    """Assert that the first suspect is one of `services` and of `kinds`, and return it."""
    assert report.verdict == "incident", report.summary
    first = report.suspects[0]
    assert first.service in services, report.summary
    assert kinds is None or first.kind in kinds, report.summary
    assert first.onset is not None, report.summary
    assert abs(first.onset - onset) <= within, report.summary
    return first
