"""The JSON of `doctor`, `services` and `agents`. Scripts rely on each key, so each is spelt out."""

import json
from collections.abc import Iterable

from opsagent.domain.checks import Checkup, ListedAgent, Listing, Status
from opsagent.domain.scope import Scope
from opsagent.util.units import rfc3339

_SCHEMA_VERSION = 1


def checkup_json(checkup: Checkup) -> str:
    checks = [
        {
            "subject": check.subject,
            "status": check.status,
            "text": check.text,
            "details": check.details,
            "fix": check.fix or None,
            "services": check.services,
        }
        for check in checkup.checks
    ]
    return _document(checkup.scope, ok=not checkup.having(Status.FAULT), checks=checks)


def listing_json(listing: Listing) -> str:
    services = [
        {"name": service.name, "labels": dict(service.labels), "signals": service.signals}
        for service in listing.services
    ]
    gaps = [{"text": f"{check.text} {check.fix}".rstrip()} for check in listing.problems]
    return _document(listing.scope, degraded=listing.degraded, services=services, gaps=gaps)


def agents_json(agents: Iterable[ListedAgent]) -> str:
    listed = [
        {
            "id": agent.id,
            "origin": agent.origin,
            "description": agent.description,
            "state": agent.state,
            "reason": agent.reason or None,
            "tools": agent.tools,
            "settings": agent.settings,
        }
        for agent in agents
    ]
    return json.dumps({"schema_version": _SCHEMA_VERSION, "agents": listed}, indent=2) + "\n"


def _document(scope: Scope | None, **content: object) -> str:
    window = scope and {
        "start": rfc3339(scope.start, scope.zone),
        "end": rfc3339(scope.end, scope.zone),
        "timezone": scope.timezone,
    }
    document = {"schema_version": _SCHEMA_VERSION, "scope": window, **content}
    return json.dumps(document, indent=2) + "\n"
