"""Notifications as Alertmanager posts them, and a plugin that blocks investigations."""

import json

from opsagent.sources.alerts import read_webhook
from opsagent.util.units import rfc3339
from tests.support.plugins import plugin_file
from tests.support.telemetry import ONSET

WEBHOOK = "/api/ops/alertmanager"
INVESTIGATE, ASK = "/api/ops/investigate", "/api/ops/ask"


def alert(pod=0, started=ONSET, ended=None, service="api"):
    return {
        "status": "resolved" if ended else "firing",
        "labels": {"alertname": "HighErrorRate", "service": service, "pod": f"{service}-{pod}"},
        "startsAt": rfc3339(started),
        "endsAt": rfc3339(ended) if ended else "0001-01-01T00:00:00Z",
    }


def notification(*alerts, group="errors"):
    return {"version": "4", "groupKey": f'{{}}:{{team="{group}"}}', "alerts": alerts or [alert()]}


def alert_group(*alerts, **more):
    return read_webhook(json.dumps(notification(*alerts, **more)).encode(), "the body", str)


class Brake:
    """While it is on, every investigation waits in a plugin, until it is cancelled."""

    def __init__(self, folder):
        self._on, self._runs = folder / "brake", folder / "runs"
        self._on.touch()
        self._runs.touch()
        sweep = f"""
            def sweep(self, assignment):
                print("sweeping")
                with open({str(self._runs)!r}, "a") as runs:
                    runs.write("x")
                while os.path.exists({str(self._on)!r}):
                    assignment.context.deadline.sleep(0.05)
                return Finding(evidence=[fact()])
        """
        self.flags = "--plugin", plugin_file(folder, sweep, "import os"), "--timeout", 600

    @property
    def runs(self):
        return len(self._runs.read_text())

    def release(self):
        self._on.unlink()
