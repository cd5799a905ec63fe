"""Turns a question about a number, in English or Chinese, into a typed request."""

import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.raw_query_parse import RawQuery
from opsagent.conversation.state import ResolvedScope, Turn
from opsagent.domain.answer import (
    COUNTED_QUANTITIES,
    LOG_QUANTITIES,
    MEAN,
    Aggregation,
    FigureRequest,
    Quantity,
)
from opsagent.domain.model import Model
from opsagent.timeparse.parse import without_times
from opsagent.util.units import Span

_DEFAULT_ROWS, MAX_ROWS = 5, 50
_QUOTED = re.compile(
    r"\"(.+?)\"|“(.+?)”|「(.+?)」|`(.+?)`|(?<![A-Za-z\d])['‘](.+?)['’](?![A-Za-z\d])"
)
_NAME = re.compile(r"[a-z\d][\w./-]*\w(?: (?:service|svc)\b)?", re.ASCII)
_AS_A_RATE = {Quantity.ERRORS: Quantity.ERROR_RATE, Quantity.REQUESTS: Quantity.TRAFFIC}

_MIN_STEM_LENGTH = 4  # "prod" is "production"

_MAX_FIGURES = 6


class QueryRequest(Model):
    """What to measure. It is also the role's stored note, which completes a follow-up."""

    wanted: tuple[FigureRequest, ...] = ()
    services: tuple[str, ...] = ()  # empty means all
    places: tuple[str, ...] = ()
    start: float
    end: float
    is_now: bool = False
    of_incident: bool = False  # its window is the one under discussion
    is_moment: bool = False  # a gauge is read at the window's end
    metrics: tuple[str, ...] = ()  # by their stored names
    versions: bool = False
    raw: RawQuery | None = None
    over: Aggregation | None = None  # for `metrics`
    counting: bool = False  # it asks how many, so a metric that is a rate is added up
    top: int | None = None
    ascending: bool = False
    contains: tuple[str, ...] = ()
    shown: int | None = None
    is_open: bool = False  # the role asked back, so the next message completes this request

    @property
    def window(self) -> Span:
        return Span(self.start, self.end)

    @property
    def is_empty(self) -> bool:
        return not (self.wanted or self.metrics or self.versions)


@dataclass
class QueryWords:
    """The parts of a question. Each step of `read` removes what it understands from `text`."""

    text: str
    services: list[str] = field(default_factory=list)
    quantities: list[Quantity] = field(default_factory=list)
    statistics: list[str] = field(default_factory=list)
    overs: list[Aggregation] = field(default_factory=list)
    top: int | None = None
    ascending: bool = False
    shown: int | None = None  # how many log lines to show
    narrower: str = ""  # a filter that only a custom query could apply
    places: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)  # by their stored names
    versions: bool = False  # it asks which version runs
    counted: str = ""  # what it counts, if not requests: "orders" in "how many orders failed?"
    unread: list[str] = field(default_factory=list)  # words that were not understood

    def read(self, names: ServiceNames | None = None, has_literal: bool = False) -> "QueryWords":
        self.text = _normalise(self.text)
        if names:
            self.text = _NAME.sub(lambda match: self._take_lookalike(match[0], names), self.text)
        self._take("threshold")
        self._take("incident")
        self.versions = bool(self._take("version"))
        whole = self.text
        self.narrower = narrower[0] if (narrower := find_mark("narrower", whole)) else ""
        ranking, showing = self._take("ranking"), self._take("showing")
        self.statistics = [_percentile(match[1] or match[2]) for match in self._take("percentile")]
        self.statistics += ["p50"] * bool(self._take("median"))
        self._take_quantities()
        self._take_overs()
        # An average would hide a disk that filled up, and a peak one that was cleared.
        if self._take("fullness") and not self.overs:
            self.overs = [Aggregation.PEAK, Aggregation.LATEST]
        if names:
            self._take_services(names)
        if ranking or (find_mark("superlative", whole) and not self.services):
            self._rank(ranking, whole)
        self._resolve_quantities(whole, showing, has_literal)
        self._take_filler()
        if (counted := find_mark("counted", whole)) and Quantity.ERRORS in self.quantities:
            self.counted = next(filter(None, counted.groups()), "")
            self.unread = [word for word in self.unread if word != self.counted]
        return self

    def _take(self, name: str, table: str = "marks") -> list[re.Match[str]]:
        pattern = re.compile(_vocabulary()[table][name], re.ASCII)
        matches = list(pattern.finditer(self.text))
        self.text = pattern.sub(" ", self.text)
        return matches

    def _take_lookalike(self, name: str, names: ServiceNames) -> str:
        """Take a service such as `memory-cache` out early, so it is not read as a signal."""
        patterns = _vocabulary()["quantities"].values()
        is_spelt_out = name in names.known or re.search(r"[ _./-]", name)
        looks_alike = any(re.search(pattern, name, re.ASCII) for pattern in patterns)
        services = names.resolve(name) if is_spelt_out and looks_alike else []
        self.services += services
        return " " if services else name

    def _take_quantities(self) -> None:
        taken = [name for name in _vocabulary()["quantities"] if self._take(name, "quantities")]
        self.quantities = [Quantity[name] for name in taken]
        if self.statistics and Quantity.LATENCY not in self.quantities:
            others = [item for item in self.quantities if item is not Quantity.REQUESTS]
            self.quantities = [Quantity.LATENCY, *others]

    def _take_overs(self) -> None:
        self.overs = [over for over in (Aggregation.PEAK, Aggregation.LOWEST) if self._take(over)]
        # "The average p99" is a p99, where "p99 and average latency" is two things.
        of_percentile = re.search(r"(?:average|avg|平均)的? (?= |$)(?! *latency)", self.text + " ")
        if average := self._take("average"):
            if Quantity.LATENCY not in self.quantities or (self.overs and self.quantities[1:]):
                self.overs.append(Aggregation.WHOLE)
                return
            before = average[0].string[: average[0].start()]
            is_listed = re.search(r"(?:[/,、和与]|and|or|vs) *(?:the )?$", before)
            if not (self.statistics and of_percentile and not is_listed):
                self.statistics.append(MEAN)

    def _take_services(self, names: ServiceNames) -> None:
        # Drop "in", so that "errors in order" names the order service and is not the idiom.
        self.services += names.named_in(re.sub(r"\bin\b(?! order (?:of|to)\b)", " ", self.text))
        self.services = list(dict.fromkeys(self.services))
        words = re.findall(r"[a-z\d]+|[^\W\x00-\x7f]", self.text)
        for length in range(min(len(words), 8), 0, -1):
            for start in range(len(words) - length + 1):
                phrase = words[start : start + length]
                if {*names.resolve(" ".join(phrase))} & {*self.services}:
                    spelt = r"(?<![a-z\d])" * phrase[0].isascii() + r"[\W_]*".join(phrase)
                    spelt += r"(?![a-z\d])" * phrase[-1].isascii()
                    self.text = re.sub(spelt, " ", self.text)

    def _rank(self, ranking: list[re.Match[str]], whole: str) -> None:
        counts = [int(group[:6]) for match in ranking for group in match.groups() if group]
        default = MAX_ROWS if find_mark("everyone", whole) else _DEFAULT_ROWS
        self.top = max(1, counts[0]) if counts else default
        self.ascending = Aggregation.LOWEST in self.overs or bool(find_mark("ascending", whole))
        # In a ranking, "highest" gives the order. Only "peak" asks for each service's peak.
        self.overs = [Aggregation.PEAK] if re.search(r"\b(?:peak|max)\b|峰值", whole) else []

    def _resolve_quantities(
        self, whole: str, showing: list[re.Match[str]], has_literal: bool
    ) -> None:
        """Decide whether "errors" means a count, a rate or log lines."""
        counting, quantities = find_mark("counting", whole), self.quantities
        is_plain = not (counting or self.top or self.overs)
        lists_errors = is_plain and quantities == [Quantity.ERRORS] and find_mark("listing", whole)
        if showing or has_literal or lists_errors or not LOG_QUANTITIES.isdisjoint(quantities):
            kinds = [
                Quantity.ERROR_LINES if item is Quantity.ERRORS else item for item in quantities
            ]
            kinds += [Quantity.LINES] * has_literal
            of_logs = sorted(LOG_QUANTITIES.intersection(kinds), key=list(Quantity).index)
            of_logs = [item for item in of_logs if item is not Quantity.LINES] or of_logs
            quantities = [item for item in kinds if item not in LOG_QUANTITIES] + of_logs
            if of_logs and not (counting or self.top) and (showing or find_mark("listing", whole)):
                counts = [int(group[:6]) for match in showing for group in match.groups() if group]
                self.shown = max(1, counts[0]) if counts else _DEFAULT_ROWS
        if {Aggregation.PEAK, Aggregation.LOWEST} & {*self.overs} or not (counting or self.top):
            quantities = [_AS_A_RATE.get(item, item) for item in quantities]
        self.quantities = list(dict.fromkeys(quantities))

    def _take_filler(self) -> None:
        for mark in ("containing", "counting", "then", "listing"):
            self._take(mark)
        for word in _vocabulary()["chinese_filler"].split():
            self.text = self.text.replace(word, " ")
        filler = set(_vocabulary()["filler"].split())
        words = re.findall(r"[a-z\d]+(?:[_./-][a-z\d]+)*|[^\W\x00-\x7f]+", self.text)
        self.unread = [word for word in dict.fromkeys(words) if word not in filler]


def build_request(
    turn: Turn,
    words: QueryWords,
    contains: tuple[str, ...],
    resolved: ResolvedScope,
    last: QueryRequest | None,
    window: Span,
) -> QueryRequest:
    """Build the request, filling in from the last one and the focus what the words omit."""
    same_thing = (
        last if last and not (words.quantities or words.metrics or words.versions) else None
    )
    keeps = last if last and not words.services and not words.top else None
    same_lines = last if last and words.quantities in ([], [Quantity.LINES]) else None
    wanted = _wanted_figures(
        words, None if words.metrics or words.versions else last, bool(contains)
    )
    services = words.services or _implied_services(turn, words, resolved, last)
    places = tuple(words.places) or (last.places if last else ())
    return QueryRequest(
        wanted=wanted,
        services=tuple((places and services_in_places(services, places, resolved)) or services),
        places=places,
        start=window.start,
        end=window.end,
        metrics=same_thing.metrics if same_thing else tuple(words.metrics),
        over=words.overs[0] if words.overs else same_thing.over if same_thing else None,
        counting=same_thing.counting if same_thing else bool(find_mark("counting", turn.question)),
        versions=same_thing.versions if same_thing else words.versions,
        top=min(words.top, MAX_ROWS) if words.top else keeps.top if keeps else None,
        ascending=keeps.ascending if keeps else words.ascending,
        contains=contains or (last.contains if last and not words.quantities else ()),
        shown=words.shown or (same_lines.shown if same_lines else None),
    )


def request_to_continue(turn: Turn, words: str) -> QueryRequest | None:
    """Return the last request if this message follows it up or answers its question."""
    last = turn.memory.read_note(QueryRequest)
    replies = last and last.is_open and not (last.wanted and QueryWords(words).read().quantities)
    return last if turn.step.follows_up or find_mark("follow_up", words) or replies else None


def split_literals(question: str) -> tuple[str, tuple[str, ...]]:
    """Return the question without the texts to search logs for, and those texts as typed."""
    literals = [next(filter(None, groups)) for groups in _QUOTED.findall(question)]
    rest = _QUOTED.sub(" ", question)
    containing = _vocabulary()["marks"]["containing"]
    bare = rf"({containing}) *([A-Za-z\d][\w.:/-]*\w|[^\x00-\x7f]+?(?=的|$))"
    if not literals and (match := re.search(bare, rest, re.ASCII | re.IGNORECASE)):
        return f"{rest[: match.end(1)]} {rest[match.end() :]}", (match[2],)
    if find_mark("containing", rest) or not LOG_QUANTITIES.isdisjoint(
        QueryWords(rest).read().quantities
    ):
        return rest, tuple(literals)
    counts_errors = Quantity.ERRORS in QueryWords(rest).read().quantities
    if counts_errors or find_mark("follow_up", rest):
        return rest, tuple(literals)
    return question, ()  # the quotes hold a name, not search text


def with_recent_length(text: str) -> str:
    """Rewrite a bare length, as in "24h error rate", as a window that ends now."""
    if without_times(text) != text or not (match := find_mark("length", text)):
        return text
    return f"{match.string[: match.start()]} in the last {match[1]} {match.string[match.end() :]}"


def take_places(words: QueryWords, text: str, resolved: ResolvedScope, context: str | None) -> None:
    """Move place names, such as "staging", from `words.unread` to `words.places`."""
    labels = {
        value.lower()
        for place in resolved.sources.places().values()
        for value in place.labels.values()
    }
    parts = (part for word in words.unread for part in word.split("/"))
    named = [*(part for part in parts if part in labels), *_mark_groups("place", text)]
    if words.services or words.top:  # otherwise "errors in billing" may name a service
        named += _mark_groups("inside", text)
    places = [
        place
        for place in dict.fromkeys(named)
        if any(_names_place(word, place) for word in words.unread)
        and not find_mark("place_kind", place)
    ]
    if places:
        words.unread = [
            word
            for word in words.unread
            if not (
                find_mark("place_kind", word) or any(_names_place(word, place) for place in places)
            )
        ]
    # A place with the context's name covers everything, so it filters nothing.
    words.places = [place for place in places if not _is_same_place(place, context or "")]


def services_in_places(
    services: Sequence[str], places: Sequence[str], resolved: ResolvedScope
) -> list[str]:
    """Return the services with these names, or with any if none is given, in all the places."""
    known = resolved.sources.places()
    names = {known[name].name for name in services if name in known}
    return [
        key
        for key, service in sorted(known.items())
        if (service.name in names or not services)
        and all(
            any(_is_same_place(place, label) for label in service.labels.values())
            for place in places
        )
    ]


def find_mark(mark: str, text: str) -> re.Match[str] | None:
    """Search the text for one of the `marks` patterns in query_words.toml."""
    return re.search(_vocabulary()["marks"][mark], _normalise(text), re.ASCII)


def _mark_groups(mark: str, text: str) -> list[str]:
    """Return the groups that a `marks` pattern captures anywhere in the text."""
    matches = re.finditer(_vocabulary()["marks"][mark], _normalise(text), re.ASCII)
    return [group for match in matches for group in match.groups() if group]


@cache
def _vocabulary() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("query_words.toml").read_text("utf-8"))


def _normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def _percentile(digits: str) -> str:
    """Spell a percentile: the digits 999 become p99.9."""
    return f"p{digits[:2]}.{digits[2:]}" if len(digits) > 2 and "." not in digits else f"p{digits}"


def _names_place(word: str, place: str) -> bool:
    return place in (word.split("/") if place.isascii() else word)


def _is_same_place(place: str, label: str) -> bool:
    short, long = sorted((place, label.lower()), key=len)
    return short == long or (
        len(short) >= _MIN_STEM_LENGTH and long.startswith(short) and long.isalpha()
    )


def _implied_services(
    turn: Turn, words: QueryWords, resolved: ResolvedScope, last: QueryRequest | None
) -> tuple[str, ...]:
    if resolved.scope.confined:
        return resolved.scope.services
    if words.top or (words.versions and find_mark("everyone", turn.question)):
        return ()
    if last:
        return last.services
    return turn.focus.subject.services or turn.focus.defaults.services


def _wanted_figures(
    words: QueryWords, last: QueryRequest | None, has_literal: bool
) -> tuple[FigureRequest, ...]:
    earlier = last.wanted if last else ()
    quantities, statistics, overs = words.quantities, words.statistics, words.overs
    if has_literal and quantities == [Quantity.LINES]:
        quantities = [
            item.quantity for item in earlier if item.quantity in LOG_QUANTITIES
        ] or quantities
    if not quantities:
        quantities = [item.quantity for item in earlier]
        statistics = statistics or [item.statistic for item in earlier if item.statistic]
    overs = (
        overs
        or [item.over for item in earlier if MEAN not in words.statistics]
        or [Aggregation.WHOLE]
    )
    wanted = (
        FigureRequest(quantity=quantity, statistic=statistic, over=over)
        for quantity in quantities
        for statistic in (quantity is Quantity.LATENCY and statistics) or [""]
        for over in (
            [Aggregation.WHOLE] if quantity in COUNTED_QUANTITIES | LOG_QUANTITIES else overs
        )
    )
    return tuple(dict.fromkeys(wanted))[:_MAX_FIGURES]
