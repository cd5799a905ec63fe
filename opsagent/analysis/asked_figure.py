"""Finds the figure that a question asks about, such as orders, and the metrics that hold it."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise, takewhile

_MAX_QUESTION_LENGTH, _MAX_METRICS = 400, 3


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FALLS = _words(
    "drop drops dropped dropping fall falls fell fallen falling dip dips dipped dipping decline "
    "declined declining decrease decreased decreasing plummet plummeted plummeting plunge plunged "
    "tank tanked tanking collapse collapsed slump slumped halve halved dry dried flatline flatlined"
)
_RISES = _words(
    "spike spikes spiked spiking rise rose risen rising jump jumped jumping surge surged surging "
    "increase increased increasing climb climbed climbing double doubled soar soared grow grew "
    "growing shoot shot explode exploded"
)
# A service can be down or stop too, so these need a subject that can only be a figure.
_LOW = _words("down low lower stop stopped zero")
_HIGH = _words("up high higher")
_EITHER = _words("ok okay fine normal off weird odd change changed")
_FEWER, _MORE = _words("fewer less few no"), _words("more many")
_ASKS_AFTER = re.compile(r"\b(?:happen\w* to|(?:wrong|going on|up) with|how (?:is|are|was|were)) ")
_CLAUSE_END = re.compile(r"[,;:.!?](?:\s|$)|\b(?:and|but|because|since|after|when|while|or)\b")
_FILLERS = _words(
    "why what whats how when did do does is are was were has have had been be being the a an our "
    "its my their this that these those so too suddenly sudden just still again really very much "
    "all go going gone went get got getting coming we i you they there it any see seeing saw seen "
    "look looks looking seem seems think know explain investigate check find out tell me us "
    "please can could would might caused cause causing made make number count volume total amount "
    "overall new daily hourly today yesterday tonight now big huge sharp sharply doing than usual "
    "ago s"
)
_PREPOSITIONS = _words("in of for from on at to by with during around per")
# The usual signals and the parts of a system, which every investigation checks anyway.
_MEASURED_ANYWAY = _words(
    "latency error failure exception timeout traffic request throughput load qps rps cpu memory "
    "heap gc disk pool connection packet queue lag backlog time duration response p50 p90 p95 p99 "
    "percentile availability uptime success performance speed health usage utilization saturation "
    "restart crash call retry 5xx 4xx 500 502 503 504 alert log metric thread space io network "
    "service server pod node host replica container instance worker endpoint api app site website "
    "system database db cluster thing anything something everything slow shut deploy release"
)
_FIGURE_NOUNS = _words("rate ratio share percentage revenue conversion gmv score")
_BUSINESS_NOUNS = _words(
    "order sale purchase booking reservation checkout payment refund invoice subscription signup "
    "registration login signin conversion revenue gmv transaction cancellation upload download"
)
_RATE_WORDS = _words("rate ratio share percentage percent")
_UNIT_WORDS = _RATE_WORDS | _words(
    "total count sum per second seconds sec s minute min m hour h dollars usd eur cents amount "
    "value gauge current number num 1m 5m rate1m rate5m"
)
_IRREGULAR = _words("sent paid sold made done taken seen built read written")
# These may follow a figure's noun in a metric's name without making it another figure.
_COMPLETED = _words(
    "placed created completed processed submitted received sent served paid sold confirmed handled "
    "delivered succeeded successful success accepted booked finished started"
)
_SYNONYMS = {"signup": "registration", "login": "signin", "sale": "order", "purchase": "order"}
_CHINESE_FIGURES = {
    "订单": "orders",
    "下单": "orders",
    "单量": "orders",
    "销量": "sales",
    "注册": "signups",
    "登录量": "logins",
    "登录数": "logins",
    "支付量": "payments",
    "转化": "conversions",
    "收入": "revenue",
    "营收": "revenue",
    "命中率": "hit ratio",
}
_CHINESE_MOVES = {
    "下降|下跌|降低|减少|变少|少了|掉了|跌了|暴跌|骤降": "fell",
    "上升|上涨|激增|增加|飙升|变多": "rose",
}


@dataclass(frozen=True, slots=True)
class AskedFigure:
    """The words for a figure in a question, and the way in which it is said to have moved."""

    words: tuple[str, ...]
    noun: str  # the one of them that a metric's name must have
    direction: int  # -1 for a fall, 1 for a rise, and 0 for either
    # False if the words may as well mean a service, so that it is no gap if no metric has them.
    is_certain: bool

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def is_of_business(self) -> bool:
        """Whether it is a figure that software commonly counts, unlike bees or house prices."""
        return not _BUSINESS_NOUNS.isdisjoint(_forms(self.noun))

    def metrics_among(self, names: Iterable[str]) -> list[str]:
        """Return the few metrics whose names fit best."""
        fits = {name: fit for name in names if (fit := self._fit(name))}
        best = max((fit[:2] for fit in fits.values()), default=None)
        chosen = sorted((n for n in fits if fits[n][:2] == best), key=lambda n: (-fits[n][2], n))
        return chosen[:_MAX_METRICS]

    def missing_from(self, text: str) -> list[str]:
        """Return the words that narrow the figure, such as `mobile`, and that `text` lacks."""
        present = _stems(_split(text))
        return [
            word
            for word in self.words
            if not (word in _RATE_WORDS or word in _COMPLETED or _forms(word) & present)
        ]

    def _fit(self, name: str) -> tuple[int, int, int] | None:
        if self.words == (name.lower(),):
            return 99, 0, 0
        words, noun = _split(name), _forms(self.noun)
        ends = [n for n in range(len(words)) if _stems(words[max(0, n - 1) : n + 1]) & noun]
        if not ends or words[-1] in ("bucket", "created", "sum", "info"):
            return None
        asked = {form for word in self.words for form in _forms(word)}
        # In order_queue_size, the orders only say which queue it is.
        after = [word for word in words[ends[0] + 1 :] if _stem(word) not in asked]
        unasked = [word for word in after if word not in _UNIT_WORDS]
        before = {_stem(word) for word in words[: ends[0]]} - asked
        if not _COMPLETED.issuperset(unasked) or before & _words("failed error cancelled rejected"):
            return None
        if self.noun not in _FIGURE_NOUNS and {*after} & _words("seconds dollars usd eur cents"):
            return None if "per" not in after else (0, 0, 0)
        return len(self.words) - len(self.missing_from(name)), -len(unasked), -len(words)


def asked_figure(question: str, is_service: Callable[[str], bool]) -> AskedFigure | None:
    """Return the figure that is asked about, or None for a service or one of the usual signals."""
    text = _in_english(question[:_MAX_QUESTION_LENGTH]).lower().replace("’", "'")
    for clause in _CLAUSE_END.split(text):
        words = re.findall(r"[a-z0-9][a-z0-9_:-]*", clause)
        for phrase, direction, is_vague in _phrases(words, clause):
            if figure := _figure_in(phrase, direction, is_vague, is_service, words):
                return figure
    return None


def metrics_named_in(question: str, names: Collection[str]) -> list[str]:
    """Return the metrics that the question spells out, such as orders_total."""
    tokens = re.findall(r"[A-Za-z][\w:.]*\w", question[:_MAX_QUESTION_LENGTH], re.ASCII)
    return [name for name in dict.fromkeys(tokens) if "_" in name and name in names][:_MAX_METRICS]


def metrics_for_words(text: str, names: Collection[str]) -> list[str]:
    """Return the metrics that a few words describe, or else those whose names have them all."""
    words = _split(text[:_MAX_QUESTION_LENGTH])
    figure = _figure_in(words, 0, False, lambda word: False, words)
    having = (name for name in names if words and {*map(_stem, words)} <= _stems(_split(name)))
    return (figure and figure.metrics_among(names)) or sorted(having, key=len)[:_MAX_METRICS]


def _phrases(words: list[str], clause: str) -> Iterable[tuple[list[str], int, bool]]:
    """Yield the words that may be a figure, its direction, and whether that alone is vague."""
    for at, word in enumerate(words):
        rest = words[at + 1 :]
        if word in _FALLS | _RISES:
            follows = rest[:1] in (["in"], ["of"]) and not word.endswith(("ed", "ing"))
            direction = 1 if word in _RISES else -1
            yield from [(words[:at], direction, False), *[(rest[1:], direction, False)] * follows]
        elif word in _LOW | _HIGH | _EITHER:
            yield words[:at], (word in _HIGH) - (word in _LOW), True
        elif word in _FEWER | _MORE:
            yield rest, 1 if word in _MORE else -1, True
    if opening := _ASKS_AFTER.search(clause):
        yield re.findall(r"[a-z0-9][a-z0-9_:-]*", clause[opening.end() :]), 0, True


def _figure_in(
    phrase: list[str],
    direction: int,
    is_vague: bool,
    is_service: Callable[[str], bool],
    clause: list[str],
) -> AskedFigure | None:
    words = [word for word in phrase if word not in _FILLERS and not word[0].isdigit()]
    while words and words[0] in _PREPOSITIONS:
        words.pop(0)
    subject = list(takewhile(lambda word: word not in _PREPOSITIONS, words))
    nouns = [word for word in subject if word not in _RATE_WORDS and not _is_participle(word)]
    if not nouns or _stem(noun := nouns[-1]) in _MEASURED_ANYWAY or noun in _MEASURED_ANYWAY:
        return None
    is_plural = noun.endswith("s") and not {"is", "was"}.intersection(clause)
    is_figure = is_plural or "_" in noun or not _FIGURE_NOUNS.isdisjoint(subject)
    if is_vague and (is_service(noun) or not is_figure):
        return None
    kept = [w for w in words if w == noun or not (w in _PREPOSITIONS or is_service(w))]
    # "Orders fell" is about orders, even where a service is named after them.
    is_counted = is_plural and _stem(noun) in _BUSINESS_NOUNS
    return AskedFigure(tuple(kept), noun, direction, is_counted or not is_service(noun))


def _in_english(question: str) -> str:
    nouns = [english for chinese, english in _CHINESE_FIGURES.items() if chinese in question]
    moves = [english for words, english in _CHINESE_MOVES.items() if re.search(words, question)]
    return f"{nouns[0]} {moves[0]}" if nouns and moves else question


def _is_participle(word: str) -> bool:
    return word in _IRREGULAR or (word.endswith("ed") and not word.endswith("eed"))


def _split(name: str) -> list[str]:
    return re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _stem(word: str) -> str:
    return re.sub(r"ies$", "y", word) if word.endswith("ies") else re.sub(r"(?<!s)s$", "", word)


def _stems(words: list[str]) -> set[str]:
    """Return each word's stem, and that of each pair, since sign_ups may be written signups."""
    return {*map(_stem, words), *(_stem(a + b) for a, b in pairwise(words))}


def _forms(word: str) -> set[str]:
    stem = _stem("".join(_split(word)))
    others = (pair for pair in _SYNONYMS.items() if stem in pair)
    return {stem, *(other for pair in others for other in pair)}
