"""Alerts and webhook bodies, as Alertmanager writes them."""

from opsagent.util.units import rfc3339

NEVER = "0001-01-01T00:00:00Z"


def alert(name, started, ended=None, summary=None, **labels):
    return {
        "status": "resolved" if ended else "firing",
        "labels": {"alertname": name, **labels},
        "annotations": {"summary": summary} if summary else {},
        "startsAt": rfc3339(started),
        "endsAt": rfc3339(ended) if ended else NEVER,
        "generatorURL": "",
    }


def body(*alerts, **fields):
    key = '{}:{alertname="Any"}'
    return {"version": "4", "groupKey": key, "receiver": "on-call", "alerts": alerts} | fields
