from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from opsagent.agents.registry import load_plugins
from opsagent.app.runtime import build_supervisor
from opsagent.demo.shop import open_shop
from opsagent.masking import Masker
from opsagent.settings.schema import Settings
from opsagent.supervisor.scope import Request
from tests.support.telemetry import DEMO_NOW, DEMO_QUESTION

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("zone", "now", "onset"),
    [
        ("Asia/Shanghai", "2026-03-11T00:05", "2026-03-10T22:03:00+08:00"),
        ("Asia/Kolkata", "2026-01-01T23:50", "2025-12-31T22:03:00+05:30"),
        ("Europe/Berlin", "2026-03-29T09:00", "2026-03-28T22:03:00+01:00"),
        ("America/New_York", "2026-11-02T03:00", "2026-11-01T22:03:00-05:00"),
    ],
)
def test_the_pool_runs_out_last_night_in_the_users_zone(investigate, zone, now, onset):
    run = investigate("昨晚 22 点订单服务为什么变慢了？", "--demo", "--tz", zone, "--now", now)

    assert run.cause == ("order-service", "connection-pool")
    assert run.report["onset"] == onset
    assert run.report["simulated"]


@pytest.mark.parametrize("seed", range(2, 7))
def test_the_analysis_does_not_depend_on_the_seed(seed):
    now, zone = datetime.fromisoformat(DEMO_NOW).timestamp(), ZoneInfo("Europe/Berlin")
    plugins = load_plugins()
    sources = open_shop(now, zone, seed, lambda shop: plugins.feeds(lambda a: a.demo_feeds(shop)))
    supervisor = build_supervisor(Settings(), sources, Masker(), plugins)

    def ask(question):
        return supervisor.investigate(Request(question, now, zone))

    first = ask(DEMO_QUESTION).suspects[0]
    assert (first.service, first.kind) == ("order-service", "connection-pool")
    for calm in ("yesterday at 18:00", "at 04:00", "in the past 3 hours"):
        assert ask(f"was anything wrong {calm}?").verdict == "healthy"


def test_asked_in_the_middle_it_finds_the_onset_before_the_window(investigate):
    run = investigate("why was it slow last night at 22:30?", "--demo", "--now", "2026-03-11T09:00")

    assert run.report["onset"] == "2026-03-10T22:03:00+00:00"
    assert run.report["suspects"][0]["ended"] == "2026-03-10T22:41:00+00:00"
    assert run.report["actions"][0]["text"].startswith("It recovered at 22:41.")
