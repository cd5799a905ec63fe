"""Reads what a question wants measured, in English or Chinese."""

import re
import tomllib
import unicodedata
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.answer import MEAN, OF_LOGS, Over, Quantity
from opsagent.timeparse.parse import without_times

USUAL_ROWS, MAX_ROWS = 5, 50
_QUOTED = re.compile(
    r"\"(.+?)\"|“(.+?)”|「(.+?)」|`(.+?)`|(?<![A-Za-z\d])['‘](.+?)['’](?![A-Za-z\d])"
)
_NAME = re.compile(r"[a-z\d][\w./-]*\w(?: (?:service|svc)\b)?", re.ASCII)
_AS_A_RATE = {Quantity.ERRORS: Quantity.ERROR_RATE, Quantity.REQUESTS: Quantity.TRAFFIC}


@cache
def _vocabulary() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("words.toml").read_text("utf-8"))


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
