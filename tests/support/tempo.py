"""A real Tempo on free loopback ports, which takes back-dated spans as OTLP JSON."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import requests

from tests.support.servers import find, free_port, on_loopback, running


@dataclass
class Tempo:
    url: str
    otlp: str

    def push(self, document, tenant=None):
        """Send the spans, and wait until a search by their time finds every trace."""
        headers = {"X-Scope-OrgID": tenant}
        answer = requests.post(f"{self.otlp}/v1/traces", json=document, headers=headers, timeout=60)
        assert answer.ok, answer.text
        scopes = (scope for each in document["resourceSpans"] for scope in each["scopeSpans"])
        spans = [span for scope in scopes for span in scope["spans"]]
        starts = [int(span["startTimeUnixNano"]) // 10**9 for span in spans]
        wanted = len({span["traceId"] for span in spans})
        params = {"q": "{}", "start": min(starts), "end": max(starts) + 1, "limit": wanted}
        give_up = time.monotonic() + 60
        while True:
            requests.post(f"{self.url}/flush", timeout=60)
            found = requests.get(f"{self.url}/api/search", params, headers=headers, timeout=60)
            if found.ok and len(found.json().get("traces", ())) == wanted:
                return
            if time.monotonic() > give_up:
                pytest.fail(f"Tempo did not store {wanted} traces: {found.text[-500:]}")
            time.sleep(0.5)


@contextmanager
def tempo(folder, *, tenants=False):
    if not (binary := find("tempo")):
        pytest.skip("no tempo on PATH; a stand-in is tested in its place")
    port, otlp, never = free_port(), f"127.0.0.1:{free_port()}", "262800h"
    config = {
        "multitenancy_enabled": tenants,
        "usage_report": {"reporting_enabled": False},
        "server": on_loopback(port),
        "memberlist": {"bind_addr": ["127.0.0.1"], "bind_port": free_port()},
        "distributor": {"receivers": {"otlp": {"protocols": {"http": {"endpoint": otlp}}}}},
        "ingester": {
            "trace_idle_period": "100ms",
            "flush_check_period": "100ms",
            "lifecycler": {"address": "127.0.0.1", "min_ready_duration": "0s"},
        },
        "compactor": {"compaction": {"block_retention": never}},
        "storage": {
            "trace": {
                "backend": "local",
                "blocklist_poll": "1s",
                "local": {"path": str(folder / "blocks")},
                # Without this slack, a block of old spans is dated by their arrival.
                "wal": {"path": str(folder / "wal"), "ingestion_time_range_slack": never},
            }
        },
    }
    (folder / "tempo.yaml").write_text(json.dumps(config))
    server = Tempo(f"http://127.0.0.1:{port}", f"http://{otlp}")
    with running([binary, "-config.file=tempo.yaml"], f"{server.url}/ready", folder):
        yield server
