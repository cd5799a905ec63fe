"""The report for alerts that could not be investigated, so that they do not vanish."""

import secrets

from opsagent.app.runtime import Runtime
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.evidence import AlertGroup, Gap
from opsagent.domain.report import Report
from opsagent.domain.scope import Scope
from opsagent.util.text import one_line
from opsagent.util.units import listed

_MAX_ALERTS = 20


def title_of(group: AlertGroup) -> str:
    return one_line(listed(list(dict.fromkeys(alert.name for alert in group.alerts))), 120)


def apology(desk: Runtime, group: AlertGroup, why: str) -> Report:
    now, zone = desk.clock(None)
    start, why = min(now, *(alert.started for alert in group.alerts)), one_line(desk.mask(why), 600)
    return Report(
        trace_id=secrets.token_hex(16),
        question=f"Why did {title_of(group)} fire?",
        verdict=Verdict.INCONCLUSIVE,
        degraded=True,
        has_data=False,
        simulated=desk.simulated,
        summary=f"{title_of(group)} could not be investigated. {why}",
        scope=Scope(start=start, end=now, baseline_start=start, timezone=zone.key),
        alerts=group.alerts[:_MAX_ALERTS],
        gaps=(Gap(text=why, partial=True),),
    )
