"""Starts Prometheus and Loki, fills them with a world, and checks that they hold all of it."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import requests
from support import servers

from stack import logs, remote_write
from stack.metrics import StackMetrics
from stack.world import StackWorld

_PROMETHEUS_FLAGS = (
    "--web.enable-remote-write-receiver",
    # A head this long takes one whole series after another, and never compacts during a run.
    "--storage.tsdb.min-block-duration=7d",
)
_LINES_PER_PUSH = 5000
_TIMEOUT_SECONDS = 300


class LoadedStack(NamedTuple):
    world: StackWorld
    prometheus: str
    loki: str


@contextmanager
def loaded(world: StackWorld) -> Iterator[LoadedStack]:
    if missing := [name for name in ("prometheus", "promtool", "loki") if not servers.find(name)]:
        sys.exit(f"Not on PATH or in .tools/bin: {', '.join(missing)}. See docs/development.md.")
    with (
        tempfile.TemporaryDirectory() as metrics_folder,
        tempfile.TemporaryDirectory() as logs_folder,
        servers.prometheus(Path(metrics_folder), [], *_PROMETHEUS_FLAGS) as prometheus,
        servers.loki(Path(logs_folder)) as loki,
    ):
        size = world.size
        print(f"{size.services} services, a window of {size.window_hours} h and 1 h of baseline")
        _load_metrics(prometheus, world)
        _load_logs(loki, world)
        print(f"  planted: pool exhaustion in {world.faulty.name} (seed {world.seed})")
        yield LoadedStack(world, prometheus, loki)


def _load_metrics(url: str, world: StackWorld) -> None:
    started, metrics = time.monotonic(), StackMetrics(world)
    for body in remote_write.bodies(metrics.times, metrics):
        _call("POST", f"{url}/api/v1/write", data=body, headers=remote_write.HEADERS)
    series = _total(f"{url}/api/v1/query", 'count({__name__=~".+"})', world)
    if series < world.size.series:
        sys.exit(f"Prometheus holds {series:,} series, not {world.size.series:,}.")
    version = _call("GET", f"{url}/api/v1/status/buildinfo").json()["data"]["version"]
    print(
        f"  Prometheus {version}: {series:,} series, scraped every {world.size.scrape_seconds} s, "
        f"served from the head block; loaded in {time.monotonic() - started:.0f} s"
    )


def _load_logs(url: str, world: StackWorld) -> None:
    started = time.monotonic()
    for labels, lines in logs.streams(world):
        values = [(str(round(instant * 1e6) * 1000), text) for instant, text in lines]
        for first in range(0, len(values), _LINES_PER_PUSH):
            stream = {"stream": labels, "values": values[first : first + _LINES_PER_PUSH]}
            _call("POST", f"{url}/loki/api/v1/push", json={"streams": [stream]})
    every_line = f'sum(count_over_time({{app=~".+"}}[{world.end - world.baseline_start}s]))'
    held = _total(f"{url}/loki/api/v1/query", every_line, world)
    if held != world.size.log_lines:
        sys.exit(f"Loki holds {held:,} lines, not {world.size.log_lines:,}.")
    print(
        f"  Loki: {held:,} lines, served from the ingester; "
        f"loaded in {time.monotonic() - started:.0f} s"
    )


def _total(url: str, query: str, world: StackWorld) -> int:
    answer = _call("GET", url, params={"query": query, "time": world.end}).json()
    return sum(int(result["value"][1]) for result in answer["data"]["result"])


def _call(method: str, url: str, **options: Any) -> requests.Response:
    answer = requests.request(method, url, timeout=_TIMEOUT_SECONDS, **options)
    if not answer.ok:
        sys.exit(f"{url} answered {answer.status_code}: {answer.text[:500]}")
    return answer
