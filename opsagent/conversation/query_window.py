"""Chooses the window of a question about a number.

A time in the question comes first, then the time that its words refer to, then the incident under
discussion, and last the default.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from opsagent.conversation.last_report import DURING_INCIDENT, names_a_time, normalise_question
from opsagent.conversation.query_parse import QueryRequest, QueryWords, find_mark
from opsagent.conversation.state import ResolvedScope, Turn, WindowChoice
from opsagent.domain.answer import Quantity
from opsagent.timeparse.parse import resolve_follow_up_time
from opsagent.util.units import MINUTE, Span

_MOMENT_SECONDS = 5 * MINUTE
# A rate shows a failure up to this long after it, so the first ones come before the onset.
_MARGIN_SECONDS = 3 * MINUTE
_FAILURES = frozenset(
    {Quantity.ERRORS, Quantity.ERROR_LINES, Quantity.TROUBLE_LINES}
    | {Quantity.RESTARTS, Quantity.OOM_KILLS}
)
_NOW_WINDOW = "the last 5 minutes"


@dataclass(frozen=True, slots=True)
class QueryScope:
    """The sources and the window for one question."""

    resolved: ResolvedScope
    window: Span
    is_moment: bool  # it stands for the moment at its end, as "at 22:10" and "now" do
    remark: str  # why this window was chosen, if the question does not show it

    @property
    def is_now(self) -> bool:
        return self.is_moment and self.resolved.now - self.window.end < 1

    def describe(self) -> str:
        """Return the line that ends every answer."""
        simulated = " Simulated data." * self.resolved.sources.simulated
        return f"Window: {self.resolved.scope.describe(self.window)}{self.remark}.{simulated}"


def find_query_scope(turn: Turn, words: str, last: QueryRequest | None) -> tuple[str, QueryScope]:
    """Return the words with any bare time dated, as "23:00" needs to be, and their scope."""
    implied, defaults = _implied_window(turn, words, last), turn.focus.defaults
    if isinstance(implied, Span):
        words = resolve_follow_up_time(words, _day_of(turn, implied), *turn.backend.clock(defaults))
    trouble, remark = turn.focus.trouble, ""
    if isinstance(implied, Span) and trouble.period and _is_same(implied, trouble.period):
        remark = ", that of the incident" if trouble.onset else ", that of the last report"
        asked = QueryWords(words).read().quantities or [
            w.quantity for w in (last.wanted if last else ())
        ]
        if trouble.onset and _FAILURES.intersection(asked):
            end = min(implied.end + _MARGIN_SECONDS, trouble.end or implied.end)
            implied = Span(implied.start - _MARGIN_SECONDS, end)
            remark += " with a margin"
    text = _window_text(implied) if isinstance(implied, Span) else implied
    resolved = turn.backend.locate(
        words, defaults.model_copy(update={"window": text}), turn.context
    )
    window, moment = resolved.scope.window, resolved.scope.focus
    is_at = moment is not None and not find_mark("roughly", words) and moment > window.start
    if moment is not None and is_at:
        window = Span(max(window.start, moment - _MOMENT_SECONDS), min(window.end, moment))
    # The last line of a file lies at the very end of its extent.
    extent = resolved.sources.extent
    end = math.floor(window.end) + bool(extent and window.end == extent.end)
    window = Span(min(math.floor(window.start), end - 1), end)
    is_implied = not names_a_time(words)
    is_moment = is_at or (
        is_implied
        and window.seconds <= _MOMENT_SECONDS + 1
        and (implied == _NOW_WINDOW or bool(last and last.is_moment))
    )
    # A flag or the question may have given another time after all.
    is_kept = isinstance(implied, Span) and _is_same(window, implied.within(extent or implied))
    return words, QueryScope(resolved, window, is_moment, remark * is_kept)


def _implied_window(turn: Turn, words: str, last: QueryRequest | None) -> Span | str | None:
    """Return the window for a question that names no time, or the words for one."""
    subject, incident, choice = turn.focus.subject, turn.focus.trouble.period, turn.step.window
    if incident and DURING_INCIDENT.search(normalise_question(words)):
        return incident
    if find_mark("now", words) or choice is WindowChoice.PRESENT:
        return _NOW_WINDOW
    if subject.period and find_mark("then", words):
        return subject.period
    if last and last.is_now:
        return _NOW_WINDOW
    if last:
        return incident if incident and last.of_incident else last.window
    if subject.period and find_mark("it", words) and choice is not WindowChoice.INCIDENT:
        return subject.period
    return incident or turn.focus.defaults.window


def _day_of(turn: Turn, implied: Span) -> Span:
    """Return the window to date a bare time by. For an incident, it is its report's."""
    trouble = turn.focus.trouble
    if trouble.start and trouble.end and implied == trouble.period:
        return Span(trouble.start, trouble.end)
    return implied


def _is_same(window: Span, other: Span) -> bool:
    return abs(window.start - other.start) <= 1 and abs(window.end - other.end) <= 1


def _window_text(window: Span) -> str:
    first, last = (
        f"{datetime.fromtimestamp(t, UTC):%Y-%m-%dT%H:%M:%SZ}" for t in (window.start, window.end)
    )
    return f"from {first} to {last}"
