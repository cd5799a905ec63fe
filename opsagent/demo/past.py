"""The simulated shop's earlier incidents."""

from datetime import datetime

from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.report import PastIncident


def _incident(
    when: str, service: str, kind: Kind, what: str, cause: str | None = None, fix: str | None = None
) -> PastIncident:
    moment = datetime.fromisoformat(when)
    return PastIncident(
        id=f"INC-{moment:%Y%m%d}-01",
        time=moment.timestamp(),
        verdict=Verdict.INCIDENT,
        service=service,
        kind=kind,
        summary=f"Simulated: {service} {what}",
        cause=cause,
        fix=fix,
    )


PAST_INCIDENTS = (
    _incident(
        "2025-06-03T09:12Z",
        "payment-service",
        Kind.CERTIFICATE,
        "failed on an expired certificate, and its error rate went from 0.1% to 41%.",
        "The card processor's TLS certificate had expired.",
        "Switched to the processor's second endpoint.",
    ),
    _incident(
        "2025-09-18T13:40Z",
        "order-service",
        Kind.CONNECTION_POOL,
        "ran out of connections, and its p99 latency went from 205 ms to 2.4 s.",
        "Release 2.9.0 held a transaction open while it called payment-service, "
        "which exhausted the pool.",
        "Rolled back release 2.9.0.",
    ),
    _incident(
        "2025-11-07T04:25Z",
        "catalog-service",
        Kind.MEMORY,
        "ran out of memory and restarted twice.",
    ),
)
