"""A question as a typed request, completed from the last one and from the conversation's scope."""

import math
from datetime import UTC, datetime

from opsagent.conversation.roles.query.placing import located
from opsagent.conversation.roles.query.words import MAX_ROWS, QueryWords, says
from opsagent.conversation.turn import Turn
from opsagent.conversation.workbench import ResolvedScope
from opsagent.domain.answer import MEAN, OF_LOGS, TALLIES, FigureRequest, Over, Quantity
from opsagent.domain.model import Model
from opsagent.timeparse.parse import with_its_day
from opsagent.util.units import MINUTE, Span

_MOMENT_SECONDS = 5 * MINUTE
_NOW = "the last 5 minutes"
_MAX_WANTED = 6


class QueryRequest(Model):
    """Also the role's note, from which a follow-up is completed."""

    wanted: tuple[FigureRequest, ...] = ()
    services: tuple[str, ...] = ()  # empty means all
    places: tuple[str, ...] = ()
    start: float
    end: float
    is_now: bool = False
    top: int | None = None
    ascending: bool = False
    contains: tuple[str, ...] = ()
    shown: int | None = None
    is_open: bool = False  # a question was asked back, so the next words complete this one

    @property
    def window(self) -> Span:
        return Span(self.start, self.end)


def followed(turn: Turn, words: str) -> QueryRequest | None:
    last = turn.memory.noted(QueryRequest)
    replies = last and last.is_open and not (last.wanted and QueryWords(words).read().quantities)
    return last if turn.leg.follows_up or says("follow_up", words) or replies else None


def _looks_back(turn: Turn, words: str) -> bool:
    """After an investigation, "what was the p99?" is about its window."""
    is_of_trouble = turn.focus.subject.kind and not turn.focus.defaults.window
    return bool(says("it", words) or (is_of_trouble and says("past", words)))


def dated(turn: Turn, words: str, last: QueryRequest | None) -> str:
    subject, clock = turn.focus.subject, turn.bench.clock(turn.focus.defaults)
    if last:
        return with_its_day(words, last.window, *clock)
    if subject.start and subject.end and (says("then", words) or _looks_back(turn, words)):
        return with_its_day(words, Span(subject.start, subject.end), *clock)
    return words


def locate(turn: Turn, words: str, last: QueryRequest | None) -> ResolvedScope:
    """A time in the question or in a flag wins over each of these."""
    defaults, subject = turn.focus.defaults, turn.focus.subject
    then = _in_words(subject.start, subject.end) if subject.start and subject.end else None
    window = defaults.window
    if says("now", words):
        window = _NOW
    elif then and says("then", words):
        window = then
    elif last:
        window = _NOW if last.is_now else _in_words(last.start, last.end)
    elif then and _looks_back(turn, words):
        window = then
    return turn.bench.locate(words, defaults.model_copy(update={"window": window}), turn.context)


def _in_words(start: float, end: float) -> str:
    first, last = (f"{datetime.fromtimestamp(t, UTC):%Y-%m-%dT%H:%M:%SZ}" for t in (start, end))
    return f"from {first} to {last}"


def request_of(
    turn: Turn,
    text: str,
    words: QueryWords,
    contains: tuple[str, ...],
    at: ResolvedScope,
    last: QueryRequest | None,
) -> QueryRequest:
    window = _window(at, text)
    keeps = last if last and not words.services and not words.top else None
    same_lines = last if last and words.quantities in ([], [Quantity.LINES]) else None
    wanted = _wanted(words, last, bool(contains))
    services = words.services or _services(turn, words, at, last)
    places = tuple(words.places) or (last.places if last else ())
    return QueryRequest(
        wanted=wanted,
        services=tuple((places and located(services, places, at)) or services),
        places=places,
        start=window.start,
        end=window.end,
        is_now=window.seconds == _MOMENT_SECONDS and at.now - window.end < 1,
        top=min(words.top, MAX_ROWS) if words.top else keeps.top if keeps else None,
        ascending=keeps.ascending if keeps else words.ascending,
        contains=contains or (last.contains if last and not words.quantities else ()),
        shown=words.shown or (same_lines.shown if same_lines else None),
    )


def _window(at: ResolvedScope, text: str) -> Span:
    window, moment, extent = at.scope.window, at.scope.focus, at.sources.extent
    if moment is not None and not says("roughly", text) and moment > window.start:
        window = Span(max(window.start, moment - _MOMENT_SECONDS), min(window.end, moment))
    # The last line of a file lies at the very end of its extent.
    end = math.floor(window.end) + bool(extent and window.end == extent.end)
    return Span(min(math.floor(window.start), end - 1), end)


def _services(
    turn: Turn, words: QueryWords, at: ResolvedScope, last: QueryRequest | None
) -> tuple[str, ...]:
    if at.scope.confined:
        return at.scope.services
    if words.top:
        return ()
    if last:
        return last.services
    return turn.focus.subject.services or turn.focus.defaults.services


def _wanted(
    words: QueryWords, last: QueryRequest | None, has_literal: bool
) -> tuple[FigureRequest, ...]:
    earlier = last.wanted if last else ()
    quantities, statistics, overs = words.quantities, words.statistics, words.overs
    if has_literal and quantities == [Quantity.LINES]:
        quantities = [one.quantity for one in earlier if one.quantity in OF_LOGS] or quantities
    if not quantities:
        quantities = [one.quantity for one in earlier]
        statistics = statistics or [one.statistic for one in earlier if one.statistic]
    overs = overs or [one.over for one in earlier if MEAN not in words.statistics] or [Over.WHOLE]
    wanted = (
        FigureRequest(quantity=quantity, statistic=statistic, over=over)
        for quantity in quantities
        for statistic in (quantity is Quantity.LATENCY and statistics) or [""]
        for over in ([Over.WHOLE] if quantity in TALLIES | OF_LOGS else overs)
    )
    return tuple(dict.fromkeys(wanted))[:_MAX_WANTED]
