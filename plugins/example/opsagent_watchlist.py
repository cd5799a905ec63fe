"""Counts log lines with phrases that a team knows to mean trouble, at any log level."""

import numpy as np
from pydantic import BaseModel

from opsagent.plugin import (
    Agent,
    Assignment,
    Finding,
    LineFilter,
    Series,
    Signal,
    Span,
    Unit,
    judge,
)

STEP = 60


class Watchlist(BaseModel):
    phrases: tuple[str, ...] = ()


class WatchlistAgent(Agent):
    id = "watchlist-agent"
    description = "Count log lines with phrases that the team knows to mean trouble."
    settings = {"watchlist": Watchlist}

    def unavailable(self) -> str | None:
        if not self.host.settings("watchlist", Watchlist).phrases:
            return "No phrases are on the watchlist (OPSAGENT_WATCHLIST_PHRASES)."
        return None if self.host.logs else "The watchlist needs logs (--loki or --from)."

    def sweep(self, assignment: Assignment) -> Finding:
        logs, scope, context = self.host.logs, assignment.scope, assignment.context
        assert logs
        span = Span(scope.baseline_start // STEP * STEP, scope.end // STEP * STEP)
        phrases = self.host.settings("watchlist", Watchlist).phrases
        filters = [LineFilter(contains=(phrase,)) for phrase in phrases]
        everything, *matches = logs.count(span, STEP, [LineFilter(), *filters], context)
        facts = []
        for phrase, counts in zip(phrases, matches, strict=True):
            for service, lines in counts.by_service.items():
                # A minute with no lines at all says nothing about the phrase.
                minutes = sorted({*everything.by_service.get(service, ()), *lines})
                series = Series(
                    service=service,
                    signal=Signal.LOG_ERRORS,
                    measure=f'lines with "{phrase}"',
                    unit=Unit.PER_MINUTE,
                    times=np.array(minutes, dtype=float),
                    values=np.array([lines.get(minute, 0) for minute in minutes], dtype=float),
                    query=logs.count_query(
                        LineFilter(services=(service,), contains=(phrase,)), STEP
                    ),
                )
                facts.append(judge(series, scope))
        return Finding(evidence=tuple(filter(None, facts)), has_data=any(facts))
