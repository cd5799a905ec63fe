"""Turns a question about a number into a typed request."""

import math
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.state import ResolvedScope, Turn
from opsagent.domain.answer import MEAN, OF_LOGS, TALLIES, FigureRequest, Over, Quantity
from opsagent.domain.model import Model
from opsagent.timeparse.parse import with_its_day, without_times
from opsagent.util.units import MINUTE, Span

USUAL_ROWS, MAX_ROWS = 5, 50
_QUOTED = re.compile(
    r"\"(.+?)\"|“(.+?)”|「(.+?)」|`(.+?)`|(?<![A-Za-z\d])['‘](.+?)['’](?![A-Za-z\d])"
)
_NAME = re.compile(r"[a-z\d][\w./-]*\w(?: (?:service|svc)\b)?", re.ASCII)
_AS_A_RATE = {Quantity.ERRORS: Quantity.ERROR_RATE, Quantity.REQUESTS: Quantity.TRAFFIC}

_MIN_STEM_LENGTH = 4  # "prod" is "production"

_MOMENT_SECONDS = 5 * MINUTE
_NOW = "the last 5 minutes"
_MAX_WANTED = 6


@cache
def _vocabulary() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("query_words.toml").read_text("utf-8"))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def says(mark: str, text: str) -> re.Match[str] | None:
    return re.search(_vocabulary()["marks"][mark], _folded(text), re.ASCII)


def marked(mark: str, text: str) -> list[str]:
    """What the mark's groups take, wherever it stands."""
    found = re.finditer(_vocabulary()["marks"][mark], _folded(text), re.ASCII)
    return [group for one in found for group in one.groups() if group]


def with_recent_length(text: str) -> str:
    """A length with no other time, as in "24h error rate", reaches to now."""
    if without_times(text) != text or not (found := says("length", text)):
        return text
    return f"{found.string[: found.start()]} in the last {found[1]} {found.string[found.end() :]}"


def split_literals(question: str) -> tuple[str, tuple[str, ...]]:
    """The question without the texts to look for in logs, and those texts as they were typed."""
    literals = [next(filter(None, groups)) for groups in _QUOTED.findall(question)]
    rest = _QUOTED.sub(" ", question)
    containing = _vocabulary()["marks"]["containing"]
    bare = rf"({containing}) *([A-Za-z\d][\w.:/-]*\w|[^\x00-\x7f]+?(?=的|$))"
    if not literals and (found := re.search(bare, rest, re.ASCII | re.IGNORECASE)):
        return f"{rest[: found.end(1)]} {rest[found.end() :]}", (found[2],)
    if says("containing", rest) or not OF_LOGS.isdisjoint(QueryWords(rest).read().quantities):
        return rest, tuple(literals)
    counts_errors = Quantity.ERRORS in QueryWords(rest).read().quantities
    if counts_errors or says("follow_up", rest):
        return rest, tuple(literals)
    return question, ()  # a name in quotes


@dataclass
class QueryWords:
    """Each step takes what it understands out of `text`."""

    text: str
    services: list[str] = field(default_factory=list)
    quantities: list[Quantity] = field(default_factory=list)
    statistics: list[str] = field(default_factory=list)
    overs: list[Over] = field(default_factory=list)
    top: int | None = None
    ascending: bool = False
    shown: int | None = None  # log lines
    narrower: str = ""
    places: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)

    def read(self, names: ServiceNames | None = None, has_literal: bool = False) -> "QueryWords":
        self.text = _folded(self.text)
        if names:
            self.text = _NAME.sub(lambda match: self._lookalike(match[0], names), self.text)
        self._take("threshold")
        whole = self.text
        self.narrower = found[0] if (found := says("narrower", whole)) else ""
        ranking, showing = self._take("ranking"), self._take("showing")
        self.statistics = [_percentile(one[1] or one[2]) for one in self._take("percentile")]
        self.statistics += ["p50"] * bool(self._take("median"))
        self._take_quantities()
        self._take_overs()
        if names:
            self._take_services(names)
        if ranking or (says("superlative", whole) and not self.services):
            self._rank(ranking, whole)
        self._settle(whole, showing, has_literal)
        self._take_filler()
        return self

    def _take(self, mark: str, table: str = "marks") -> list[re.Match[str]]:
        pattern = re.compile(_vocabulary()[table][mark], re.ASCII)
        found = list(pattern.finditer(self.text))
        self.text = pattern.sub(" ", self.text)
        return found

    def _lookalike(self, name: str, names: ServiceNames) -> str:
        """A service such as `memory-cache` must not be read as a signal."""
        patterns = _vocabulary()["quantities"].values()
        is_spelt_out = name in names.known or re.search(r"[ _./-]", name)
        looks_alike = any(re.search(pattern, name, re.ASCII) for pattern in patterns)
        found = names.resolve(name) if is_spelt_out and looks_alike else []
        self.services += found
        return " " if found else name

    def _take_quantities(self) -> None:
        taken = [name for name in _vocabulary()["quantities"] if self._take(name, "quantities")]
        self.quantities = [Quantity[name] for name in taken]
        if self.statistics and Quantity.LATENCY not in self.quantities:
            others = [one for one in self.quantities if one is not Quantity.REQUESTS]
            self.quantities = [Quantity.LATENCY, *others]

    def _take_overs(self) -> None:
        self.overs = [over for over in (Over.PEAK, Over.LOWEST) if self._take(over)]
        # "The average p99" is a p99, where "p99 and average latency" is two things.
        of_percentile = re.search(r"(?:average|avg|平均)的? (?= |$)(?! *latency)", self.text + " ")
        if average := self._take("average"):
            if Quantity.LATENCY not in self.quantities or (self.overs and self.quantities[1:]):
                self.overs.append(Over.WHOLE)
                return
            before = average[0].string[: average[0].start()]
            is_listed = re.search(r"(?:[/,、和与]|and|or|vs) *(?:the )?$", before)
            if not (self.statistics and of_percentile and not is_listed):
                self.statistics.append(MEAN)

    def _take_services(self, names: ServiceNames) -> None:
        # Here "errors in order" is no idiom.
        self.services += names.named_in(re.sub(r"\bin\b(?! order (?:of|to)\b)", " ", self.text))
        self.services = list(dict.fromkeys(self.services))
        words = re.findall(r"[a-z\d]+|[^\W\x00-\x7f]", self.text)
        for length in range(min(len(words), 8), 0, -1):
            for start in range(len(words) - length + 1):
                phrase = words[start : start + length]
                if {*names.resolve(" ".join(phrase))} & {*self.services}:
                    spelt = r"(?<![a-z\d])" * phrase[0].isascii() + r"[\W_]*".join(phrase)
                    self.text = re.sub(
                        spelt + r"(?![a-z\d])" * phrase[-1].isascii(), " ", self.text
                    )

    def _rank(self, ranking: list[re.Match[str]], whole: str) -> None:
        counts = [int(group[:6]) for one in ranking for group in one.groups() if group]
        unsaid = MAX_ROWS if says("everyone", whole) else USUAL_ROWS
        self.top = max(1, counts[0]) if counts else unsaid
        self.ascending = Over.LOWEST in self.overs or bool(says("ascending", whole))
        # In a ranking, "highest" gives the order. Only "peak" asks for each service's peak.
        self.overs = [Over.PEAK] if re.search(r"\bpeak\b|峰值", whole) else []

    def _settle(self, whole: str, showing: list[re.Match[str]], has_literal: bool) -> None:
        """Whether "errors" are a count, a rate or lines of the log."""
        counting, own = says("counting", whole), self.quantities
        is_plain = not (counting or self.top or self.overs)
        lists_errors = is_plain and own == [Quantity.ERRORS] and says("listing", whole)
        if showing or has_literal or lists_errors or not OF_LOGS.isdisjoint(own):
            kinds = [Quantity.ERROR_LINES if one is Quantity.ERRORS else one for one in own]
            kinds += [Quantity.LINES] * has_literal
            of_logs = sorted(OF_LOGS.intersection(kinds), key=list(Quantity).index)
            of_logs = [one for one in of_logs if one is not Quantity.LINES] or of_logs
            own = [one for one in kinds if one not in OF_LOGS] + of_logs
            if of_logs and not (counting or self.top) and (showing or says("listing", whole)):
                counts = [int(group[:6]) for one in showing for group in one.groups() if group]
                self.shown = max(1, counts[0]) if counts else USUAL_ROWS
        if {Over.PEAK, Over.LOWEST} & {*self.overs} or not (counting or self.top):
            own = [_AS_A_RATE.get(one, one) for one in own]
        self.quantities = list(dict.fromkeys(own))

    def _take_filler(self) -> None:
        for mark in ("containing", "counting", "then", "listing"):
            self._take(mark)
        for word in _vocabulary()["chinese_filler"].split():
            self.text = self.text.replace(word, " ")
        filler = set(_vocabulary()["filler"].split())
        words = re.findall(r"[a-z\d]+(?:[_./-][a-z\d]+)*|[^\W\x00-\x7f]+", self.text)
        self.unread = [word for word in dict.fromkeys(words) if word not in filler]


def _percentile(digits: str) -> str:
    """p999 is the 99.9th."""
    return f"p{digits[:2]}.{digits[2:]}" if len(digits) > 2 and "." not in digits else f"p{digits}"


def take_places(words: QueryWords, text: str, at: ResolvedScope, context: str | None) -> None:
    """Moves the words that name a place from those not understood to `words.places`."""
    labels = {
        value.lower() for one in at.sources.places().values() for value in one.labels.values()
    }
    parts = (part for word in words.unread for part in word.split("/"))
    named = [*(part for part in parts if part in labels), *marked("place", text)]
    if words.services or words.top:  # or else "errors in billing" may name a service
        named += marked("inside", text)
    places = [
        place
        for place in dict.fromkeys(named)
        if any(_holds(word, place) for word in words.unread) and not says("place_kind", place)
    ]
    if places:
        words.unread = [
            word
            for word in words.unread
            if not (says("place_kind", word) or any(_holds(word, place) for place in places))
        ]
    # All that a context reads is in it.
    words.places = [place for place in places if not _is(place, context or "")]


def located(services: Sequence[str], places: Sequence[str], at: ResolvedScope) -> list[str]:
    """These services or their namesakes, as far as they are in the places. None means all."""
    known = at.sources.places()
    names = {known[one].name for one in services if one in known}
    return [
        key
        for key, one in sorted(known.items())
        if (one.name in names or not services)
        and all(any(_is(place, label) for label in one.labels.values()) for place in places)
    ]


def _holds(word: str, place: str) -> bool:
    return place in (word.split("/") if place.isascii() else word)


def _is(place: str, label: str) -> bool:
    short, long = sorted((place, label.lower()), key=len)
    return short == long or (
        len(short) >= _MIN_STEM_LENGTH and long.startswith(short) and long.isalpha()
    )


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
