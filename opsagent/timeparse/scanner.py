"""Finds the phrases in a text that express a time.

The text is cut into tokens, adjacent tokens form runs, and a doubtful token such as a bare number
is kept only if its neighbours show that it is a time.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from opsagent.timeparse import chinese, english, english_lengths
from opsagent.timeparse.tokens import (
    Ago,
    Clock,
    Connective,
    Day,
    DayPart,
    Epoch,
    Folded,
    Keyword,
    Lasting,
    Match,
    Offset,
    Token,
    TokenRule,
    Trust,
    Unreadable,
    Value,
    Zone,
)

# Letters and digits with single marks between: "today-feed", "10.0.0.1:22", "/noon", "2-3pm".
_COMPOUND = re.compile(
    r"\w*::[\w:]+|\w+\.[a-z]{2,5}:\d[\d:]*"  # "fe80::10:20", "app.js:12:34"
    r"|[?&](?:from|to)=[\w:.%+-]+"  # of a request; a dashboard's range was read before
    r"|/?\w+(?:(?:[-/]|\.(?![A-Z][a-z])|(?<=\d):)\w+)*",  # but not "at 3pm.Why?"
    re.ASCII,
)
_RUN_TOGETHER = Unreadable("it runs into the name before it, so put a space between them")

_CUES = {
    Connective.AT,
    Connective.ON,
    Connective.SINCE,
    Connective.FROM,
    Connective.BETWEEN,
    Connective.UNTIL,
}
_JOINS = {Connective.TO, Connective.DASH, Connective.AND, Connective.UNTIL}
_LIMITS = ("until", "till", "til", "after", "before")
_CLAUSE_END = r"$|[,.;?!](?!\d)| (?:then|and|but|now|it)\b"
_ATTEMPT_WORDS = r"\b(?:retr\w+|g[ia]ves? up|stops|dies|fails|times out|trips|wait\w*) $"
_RECENT_EPOCH = 1_600_000_000
_QUANTITY_UNIT = (
    r" ?(?:%|[+*x×]|/\w|(?:percent|pct|per|[kmgt]i?b?|[rqt]p[sm]|req|ms|s|sec|min|h|hr|hour|minute"
    r"|second|day|cpu|core|times|million|thousand|hundred|out of|(?:second|minute|hour|day)s)\b"
    r"|[个次台条倍秒毫核万分%])"
)
_PLURAL = r" (?:of\b|(?!was\b|is\b|has\b|does\b|its\b|this\b|as\b)[a-z]+s\b)"
# Words after which "at 10" is a level, and "from 2 to 10" a change in one.
_LEVEL_WORDS = (
    r"\b(?:is|are|was|were|be|been|stuck|sat|sits?|sitting|stay\w*|hover\w*|capp?\w*|peak\w*"
    r"|max\w*|set|pinned|flat|steady|hold\w*|held|runn\w*|runs?|remain\w*|limit\w*|only|still"
    r"|size|count|depth|load|took|takes?|look\w*|line|offset) $"
)
_EVENT_WORDS = r"\b(?:outage|incident|spike|blip|alert|page|deploy|restart|crash|this|that) was $"
# After these, "at 10" is still an hour, but "at 2000", "at 80" and "around 1.25" are readings.
_GAUGE_WORDS = (
    r"\b(?:cpu|mem|memory|heap|disk|latency|p\d+|queue|lag|pool|rate|[rqt]ps|usage|traffic"
    r"|connections|threads|timeout) $"
)
# After these, a number that looks like a recent epoch is one, and not an id.
_TROUBLE_WORDS = (
    r"\b(?:errors?|slow|down|happened|spiked?|broke|failed|failing|outage|time)[,:]? \(?$"
)
_CHANGE_WORDS = (
    r"\b(?:went|go(?:es|ing|ne)?|r[io]s(?:e|en|ing)|gr[eo]w\w*|f[ae]ll\w*|scal\w+|jump\w*|drop\w*"
    r"|climb\w*|increas\w+|decreas\w+|chang\w+|(?:up|down)grad\w+|bump\w*|rais\w+|reduc\w+|var[yi]\w*"
    r"|spik\w+|flap\w*|oscillat\w+|fluctuat\w+|replicas)(?: (?!down\b)[\w-]+){0,2} $"
)

_TOKEN_SEPARATOR = re.compile(r"[ ,():]{0,3}|'s ")
_TRAILING = {Connective.ONWARDS, Connective.BEFOREHAND, Connective.IN_BETWEEN, Connective.OR_SO}
_NEVER_LEADING = _TRAILING | {Connective.AND}


class Phrase(NamedTuple):
    start: int
    end: int
    values: tuple[Value, ...]
    tokens: list[Token]

    @property
    def offset(self) -> Offset | None:
        return next((value for value in self.values if isinstance(value, Offset)), None)


def find_phrases(folded: Folded) -> list[Phrase]:
    """Return the text's time phrases. An offset, such as "two hours after", is one of its own."""
    phrases = []
    for run in _runs(_scan(folded), folded):
        kept = [
            token for token, keep in zip(run, _tokens_to_keep(run, folded), strict=True) if keep
        ]
        for tokens in _runs(kept, folded):
            phrases += [phrase_of(list(part)) for _, part in groupby(tokens, _offset_position)]
    return list(filter(None, phrases))


def phrase_of(run: list[Token]) -> Phrase | None:
    """Join adjacent tokens into a phrase, or return None if they are all connectives."""
    if not (tokens := _trimmed(run)):
        return None
    values = tuple(value for token in tokens for value in token.values)
    return Phrase(tokens[0].start, tokens[-1].end, values, tokens)


def _offset_position(token: Token) -> int | None:
    return token.start if isinstance(token.values[0], Offset) else None


def _runs(tokens: list[Token], folded: Folded) -> Iterator[list[Token]]:
    """Group tokens that have only spaces or punctuation between them."""
    run: list[Token] = []
    for token in tokens:
        if run and (
            token.connective is Connective.THAN
            or not _TOKEN_SEPARATOR.fullmatch(folded.text, run[-1].end, token.start)
        ):
            yield run
            run = []
        run.append(token)
    if run:
        yield run


def _trimmed(run: list[Token]) -> list[Token]:
    """Drop the connectives at either end that belong to the surrounding sentence."""
    times = [at for at, token in enumerate(run) if not token.connective]
    if not times:
        return []
    first, last = times[0], times[-1]
    while first > 0 and run[first - 1].connective not in _NEVER_LEADING:
        first -= 1
    while last + 1 < len(run) and run[last + 1].connective in _TRAILING:
        last += 1
    return run[first : last + 1]


def _scan(folded: Folded) -> list[Token]:
    """Cut the text into tokens, leaving out those that are part of a name such as `today-feed`."""
    tokens = list(_matches(folded))
    in_names = _positions_in_names(folded.cased, tokens)
    kept = []
    for token in tokens:
        if token.start not in in_names and token.end - 1 not in in_names:
            kept.append(token)
        elif token.trust is Trust.SURE and not folded.text[token.start : token.end].isascii():
            # Chinese has no spaces, so "api-22点" may be api-2 at two.
            kept.append(token._replace(values=(_RUN_TOGETHER,)))
    return kept


def _rules_for(text: str) -> list[TokenRule]:
    rules = [*([] if text.isascii() else chinese.RULES), *english_lengths.RULES, *english.RULES]
    return [rule for rule in rules if any(needed in text for needed in rule.needs)]


def _matches(folded: Folded) -> Iterator[Token]:
    def search(rule: TokenRule, position: int) -> Match | None:
        text = folded.cased if rule.cased else folded.text
        return re.compile(rule.pattern, re.ASCII).search(text, position)

    ahead = [(rule, match) for rule in _rules_for(folded.text) if (match := search(rule, 0))]
    while ahead:
        rule, best = min(ahead, key=_precedence)
        yield Token(best.start(), best.end(), tuple(rule.read(best)), rule.trust)
        # A rule searches again only once its match is passed, so each scans the text once.
        ahead = [
            (rule, match)
            for rule, old in ahead
            if (match := old if old.start() >= best.end() else search(rule, best.end()))
        ]


def _precedence(candidate: tuple[TokenRule, Match]) -> tuple[int, int, bool]:
    rule, match = candidate
    return match.start(), -match.end(), rule.trust is not Trust.SURE


def _positions_in_names(text: str, tokens: list[Token]) -> set[int]:
    """Return the positions inside names. A compound is a name unless tokens cover all of it."""
    covered = {position for token in tokens for position in range(token.start, token.end)}
    in_names: set[int] = set()
    for compound in _COMPOUND.finditer(text):
        positions = range(*compound.span())
        if any(at not in covered and text[at] != ":" for at in positions):
            in_names.update(positions)
    return in_names


def _tokens_to_keep(run: list[Token], folded: Folded) -> list[bool]:
    """Decide for each token in a run whether to keep it as part of a time."""
    keep = [
        token.trust is Trust.SURE or (token.trust is Trust.NUMBER and _is_hour(run, at, folded))
        for at, token in enumerate(run)
    ]
    for at, token in enumerate(run):
        if token.trust is Trust.CUED:
            keep[at] = _is_cued(run, at, folded)
    # Two passes, because one doubtful token may depend on another: "fri night UTC".
    for _ in range(2):
        for at, token in enumerate(run):
            if not keep[at] and token.trust is not Trust.NUMBER:
                keep[at] = _is_beside_a_time(run, at, keep)
    return keep


def _connective_at(run: list[Token], at: int) -> Connective | None:
    return run[at].connective if 0 <= at < len(run) else None


def _neighbour(run: list[Token], at: int, step: int) -> int | None:
    """Return the index of the nearest token on one side that is not a connective."""
    for other in range(at + step, at + 4 * step, step):
        if 0 <= other < len(run) and not run[other].connective:
            return other
    return None


def _is_cued(run: list[Token], at: int, folded: Folded) -> bool:
    if isinstance(value := run[at].values[0], Epoch):
        if _connective_at(run, at + 1) in (Connective.OR_SO, Connective.ONWARDS):
            return True
        if value.seconds > _RECENT_EPOCH and re.search(
            _TROUBLE_WORDS, folded.before(run[at].start)
        ):
            return True
        if _connective_at(run, at - 1) is Connective.ON or re.search(
            _LEVEL_WORDS, folded.before(run[at - 1].start)
        ):
            return False
    return _connective_at(run, at - 1) in _CUES or _connective_at(run, at + 1) is Connective.ONWARDS


def _is_beside_a_time(run: list[Token], at: int, keep: list[bool]) -> bool:
    value = run[at].values[0]
    for step in (-1, 1):
        other = _neighbour(run, at, step)
        if other is None or not keep[other] or isinstance(run[other].values[-1], Lasting | Keyword):
            continue
        if isinstance(value, Epoch):
            # "Order 1735077600 yesterday" is an id; the end of a range of epochs is not.
            if isinstance(run[other].values[0], Epoch):
                return True
        elif isinstance(value, Zone):
            if step < 0 or isinstance(run[other].values[0], Clock):
                return True
        elif not isinstance(run[other].values[0], Zone):
            return True
    return False


def _is_hour(run: list[Token], at: int, folded: Folded) -> bool:
    """Return whether a bare number is an hour, as in "at 10" and "2-3pm" but not "at 10 rps"."""
    if _connective_at(run, at + 1) in _JOINS and (last := _neighbour(run, at, 1)) is not None:
        if _is_clock(run[last]) and _is_range(run, at, last, folded):
            return True
        if run[last].trust is Trust.NUMBER and _connective_at(run, at + 1) is not Connective.AND:
            return False
    if _connective_at(run, at - 1) in _JOINS or _connective_at(run, at - 2) in _JOINS:
        first = _neighbour(run, at, -1)
        if first is not None and _ends_range(run, first, at, folded):
            return True
    return _is_single_hour(run, at, folded)


def _is_clock(token: Token) -> bool:
    return isinstance(token.values[0], Clock)


def _is_quantity(token: Token, folded: Folded, *, plurals: bool = True) -> bool:
    after = folded.after(token.end)
    return bool(re.match(_QUANTITY_UNIT, after) or (plurals and re.match(_PLURAL, after)))


def _has_day(run: list[Token], first: int, last: int) -> bool:
    before, after = _neighbour(run, first, -1), _neighbour(run, last, 1)
    near = (run[at].values[0] for at in (before, after) if at is not None)
    return any(isinstance(value, Day | DayPart | Zone | Ago) for value in near)


def _fits_a_clock(token: Token) -> bool:
    return isinstance(clock := token.values[0], Clock) and clock.hour <= 24


def _is_range(run: list[Token], first: int, last: int, folded: Folded) -> bool:
    """Return whether the number at `first` starts a range of hours."""
    lead, join = _connective_at(run, first - 1), _connective_at(run, first + 1)
    if not _fits_a_clock(run[first]) or (join is Connective.AND and lead is not Connective.BETWEEN):
        return False
    if run[last].trust is not Trust.NUMBER:
        # In "pod 2 - 3pm", the dash is punctuation.
        return first > 0 or join is not Connective.DASH or run[first].end == run[first + 1].start
    if not _fits_a_clock(run[last]) or _is_quantity(run[last], folded):
        return False
    before = folded.before(run[first - 1 if lead else first].start)
    if re.search(_CHANGE_WORDS, before) or re.search(_LEVEL_WORDS, before):
        return False
    following = _neighbour(run, last, 1)
    if following is not None and _is_clock(run[following]):
        return False
    return lead in _CUES or (first > 0 and _has_day(run, first, last))


def _ends_range(run: list[Token], first: int, last: int, folded: Folded) -> bool:
    if run[first].trust is Trust.NUMBER:
        return _is_range(run, first, last, folded)
    if not _fits_a_clock(run[last]) or _is_quantity(run[last], folded):
        return False
    if _connective_at(run, first + 1) is Connective.AND:
        return any(
            token.connective is Connective.BETWEEN for token in run[max(0, first - 3) : first]
        )
    has_clock = any(isinstance(value, Clock) for value in run[first].values)
    return has_clock or _connective_at(run, first + 1) is Connective.UNTIL


def _is_single_hour(run: list[Token], at: int, folded: Folded) -> bool:
    """Return whether a bare number that is not part of a range is an hour."""
    token = run[at]
    with_day = _has_day(run, at, at)
    if _is_quantity(token, folded, plurals=not with_day) or (at > 0 and _is_clock(run[at - 1])):
        return False
    if _connective_at(run, at + 1) is Connective.OR_SO and folded.after(token.end).startswith(
        ("ish", "-ish")
    ):
        return True
    following = run[at + 1].values[0] if at + 1 < len(run) else None
    # "14 UTC" and "2 in the morning", but not "node 2 in the morning".
    opens_text = token.start == 0 and isinstance(following, DayPart)
    if (opens_text or isinstance(following, Zone)) and _fits_a_clock(token):
        return True
    if at > 0 and isinstance(offset := run[at - 1].values[0], Offset) and not offset.looks_back:
        return _fits_a_clock(token)  # "two hours after 9"
    lead = _connective_at(run, at - 1)
    if lead is None or lead is Connective.DASH:
        # "Last night 10?" and "~10 last night", but not "last night 10 pods died".
        ends = following is not None or not re.match(r" ?\w", folded.after(token.end))
        return at > 0 and with_day and ends and _fits_a_clock(token)
    return _follows_a_cue(run, at, folded, with_day=with_day)


def _follows_a_cue(run: list[Token], at: int, folded: Folded, *, with_day: bool) -> bool:
    token, cue = run[at], run[at - 1]
    if (
        at > 1
        and _connective_at(run, at - 2) is Connective.SINCE
        and cue.connective is Connective.AT
    ):
        cue = run[at - 2]  # "since about 9"
    number, word = folded.text[token.start : token.end], folded.text[cue.start : cue.end]
    # "Fine until 9" and "slow after 9", but not "after 9 retries".
    is_limit = word in _LIMITS and bool(re.match(_CLAUSE_END, folded.after(token.end)))
    is_limit = is_limit and not re.search(_ATTEMPT_WORDS, folded.before(cue.start))
    counts = _is_quantity(token, folded)
    if not (is_limit or _leads_an_hour(cue.connective, word, with_day=with_day, counts=counts)):
        return False
    if re.fullmatch(r"0\d(?:\.?\d\d)?", number):  # no quantity is written "03" or "0312"
        return True
    before = folded.before(cue.start)
    if number == "0" or (re.search(_LEVEL_WORDS, before) and not re.search(_EVENT_WORDS, before)):
        return False
    plain_hour = _fits_a_clock(token) and (len(number) <= 2 or number.isalpha())
    if not plain_hour and re.search(_GAUGE_WORDS, before):
        return False
    return with_day or _fits_a_clock(token)


def _leads_an_hour(lead: Connective | None, word: str, *, with_day: bool, counts: bool) -> bool:
    if word in ("at", "@", "since"):
        return True
    if counts or word == "by":  # "yesterday about 10 pods died", "up by 10 yesterday"
        return False
    return word in ("around", "at like") or (with_day and lead in _CUES - {Connective.ON})
