"""Tells what a question says about each of its times: trouble, health, a change or a recovery.

A word such as "fine", "broke" or "deployed" is a mark. The question is cut into clauses, and each
time takes the role of the mark beside it in its clause.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby, pairwise
from typing import NamedTuple

from opsagent.timeparse.scanner import Phrase, phrase_of
from opsagent.timeparse.tokens import (
    Ago,
    Clock,
    Connective,
    Day,
    Epoch,
    Folded,
    Keyword,
    Token,
    Value,
)


class Role(Enum):
    UNMARKED = auto()
    TROUBLE = auto()
    NOTICED = auto()  # "paged at 3", "was it ok at 3?": the time asked about, unless another is
    FINE = auto()
    PARTLY_FINE = auto()  # "no alerts", "CPU was fine": something else may have been wrong then
    CHANGE = auto()
    RECOVERY = auto()


class Mention(NamedTuple):
    phrase: Phrase
    role: Role
    clause: int


class _Mark(NamedTuple):
    start: int
    end: int
    role: Role


# The patterns match the question's outline, in which each character of a time is this one.
TIME = "\0"

# Each role's marks, separated by " | " or a new line. A mark's pattern starts with plain letters.
_WELL = r"""fine | ok(?:ay)? | alright | all right | healthy | normal(?:ly)? | good | great | well
    stable | green | fast | quiet | clean | happy | smooth(?:ly)? | perfect(?:ly)? | snappy
    work(?:s|ed|ing) | pass(?:ed|ing) | succe(?:eded|eding|ss|ssful) | up and running
    responsive | nominal | flawless(?:ly)? | behav(?:ed|ing)(?! (?:\w+ly|weird|odd|strange|like))
    like a charm | smooth sailing | without a hitch | went through(?! the) | baseline | error-free
    could still \w+ | last success\w*(?: \w+)? | was(?:n'?t| not)(?= ?(?:[,.;?!]|$))
    did(?:n'?t| not) (?:do (?:this|that|it)|happen) | latency was low | no such \w+
    they did(?! ?n)(?= ?\x00) | used to be \w+"""
_MARKS = {
    Role.RECOVERY: r"""recover(?:ed|y|s) | resolved | fixed | mitigated | cleared | it went away
        came back(?: up)? | back (?:up|to normal) | ended | stopped(?! \w+ing)
        恢复(?:正常)? | 好了 | 修复 | 结束""",
    Role.FINE: f"""{_WELL}
        正常 | 还好 | 好好的 | 好的 | 挺好 | 挺快 | 很快 | 稳定 | 健康 | 能用 | 可以的 | 没事""",
    Role.CHANGE: r"""deploy\w* | redeploy\w* | releas\w+ | roll(?:ed|ing)?[ -]?(?:out|back)s?
        shipped | push(?:ed)? | merged? | upgrad\w+ | downgrad\w+ | migrat\w+ | changed? | updated?
        flipped | enabled | switched | scaled | cutover | went (?:out|live) | hotfix | patched
        reverted | we (?:restarted|rebooted|bounced)
        发布 | 上线 | 部署 | 发了?版 | 变更 | 升级 | 回滚 | 改了 | 扩容""",
    Role.NOTICED: r"""paged? | noticed | alert\w* | alarms? | fired | reported | woken? | restart\w*
        checked | 告警 | 报警 | 发现 | 重启""",
    Role.TROUBLE: r"""slow\w* | sluggish | lag(?:gy|ging) | down | broken? | break(?:s|ing)?
        fail\w* | error\w* | crash\w* | time[sd]? ?outs? | timing out | 4(?:\d\d|xx)(?:s|ing)?
        5(?:\d\d|xx)(?:s|ing)? | spik\w+ | outage | incident | dead | died | dying | bad | wrong
        hang\w* | hung | stuck | fell over | blew up | tanked | degrad\w+ | oom\w* | problems?
        issues? | trouble | unhealthy | unstable | unavailable | flak\w+ | flapping | high | red
        exceptions? | dropp\w+ | throwing | on fire | complain\w+ | started | began | acting up
        stall\w+ | jumped | busted | crawling | fell apart | doubled | tripled | shot up
        went through the roof | stopped \w+ing | worse
        慢 | 卡 | 挂 | 崩 | 宕 | 超时 | 报错 | 出错 | 错误 | 失败 | 异常
        故障 | 问题 | 不行 | 不可用 | 打不开 | 飙 | 坏 | 炸""",
}
_ONE_MARK = r"((\w+(?!\?)).*?)(?= \| |$)"
# Before a noun, as in "healthy pods" and "good morning", a word of health is not about a time.
_NOUN = (
    r" (?!(?:and|but|then|when|until|till|before|after|since|again|earlier|just|only|for|at|in|as"
    r"|all|so|now|not|its?|is|was|why|what|though|here|run|check|one|fine|ok|well|normally)\b)[a-z]"
)
# The lack of these is health, unlike the lack of errors or alerts.
_ANY_TROUBLE = r"problems?|issues?|trouble|wrong|complain\w+"
_PAST_TENSE = (
    r"\b(?:was|were) [a-z\d]|\b(?:had|could|ran|went|took|felt|held"
    r"|(?!happened|occurred|appeared|observed|speed|need)[a-z]{3,}ed)\b"
)
_NO_PRAISE = ("than ", "above ", "below ", "200 ")
_NEGATIONS = ("no", "never", "zero", "without", "nt ", "n't", "不", "没", "无", "未")
_NEGATION = (
    r"(?:(?:\b(?:not|no|never|zero|without|nothing|no longer|(?:is|was|were|are|did|does|has)nt)"
    r"|n't) (?:(?:been|be|really|even|any|seeing|see|have|so|too|very|look\w*|was) )?"
    r"|[不没无未]有?[太再是]?(?:任何|什么|啥|出)?)$"
)
_ONE_SIGNAL = (
    r"\b(?:cpu|memory|disk|db|database|metrics|graphs?|dashboards?|logs|checks?|traffic|network)\b"
    r"|内存|磁盘|数据库|监控|日志"
)
_ASKS = (
    rf"^[ {TIME}]*(?:was|were|is|are|did|has|have) "
    r"(?!(?:all|still|running|been|fine|ok|okay|good|healthy|normal|stable|working)\b(?! \w+s\b))"
    r"|\b(?:check|confirm|verify|whether|if|make sure)\b|[吗么]|是否|正不正常|有没有"
)
_STATES = r"\b(?:was|were|worked|looked|seemed)\b|还|都|一切"
_INTERJECTION = rf"(?:ok(?:ay)?|well|alright|good|great|好的)(?! ?{TIME})"
_CLAUSE_BREAK = (
    r"[,;?!()]|\.(?!\w)| --? |->|、|但|可是|不过|然后|结果|导致|后(?!端|台)|以来"
    r"|\b(?:but|and|then|because|caus\w+|after|before|since|until|when|while|(?:al)?though|yet)\b"
)
_MAX_TOKENS = 20  # no real phrase has more, and looking at each pair takes quadratic time
_JOINS = {Connective.TO, Connective.DASH, Connective.UNTIL}


class Outline:
    """A question's times with their roles, and what its other words say."""

    def __init__(self, folded: Folded, phrases: list[Phrase]) -> None:
        characters = list(folded.text.replace(TIME, " "))
        for phrase in phrases:
            characters[phrase.start : phrase.end] = TIME * (phrase.end - phrase.start)
        self.text = "".join(characters)
        self._folded = folded
        self._marks = list(self._find_marks()) if phrases else []
        self._breaks = [match.start() for match in re.finditer(_CLAUSE_BREAK, self.text, re.ASCII)]
        parts = [part for phrase in phrases for part in self._split(phrase)]
        self.mentions = [
            mention
            for clause, group in groupby(parts, lambda part: self._clause(part.start))
            for mention in self._in_clause(clause, list(group))
        ]

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.text, re.ASCII))

    @property
    def is_ongoing(self) -> bool:
        """Whether the trouble is told in the present tense: "checkout is failing"."""
        present = (
            r"(?:\b(?:is|are|its|keeps?|getting|seeing)|(?:it|that|thing)'s|'re) (?:[\w-]+ ){0,2}$"
        )
        negated = r"(?<!\bi )\b(?:is|are|does|ca|wo)n'?t\b|\b(?:is|are) not\b|\bcannot\b"
        troubles = (mark for mark in self._marks if mark.role is Role.TROUBLE)
        return self.says(negated) or any(
            re.search(present, self._before(m.start)) for m in troubles
        )

    @property
    def still_goes_on(self) -> bool:
        if not any(
            word in self.text for word in ("still", "since", "recover", "恢复", "还在", "仍")
        ):
            return False
        troubles = (mark for mark in self._marks if mark.role is Role.TROUBLE)
        return any(re.search(r"\bstill (?:\w+ )?$", self._before(m.start)) for m in troubles) or (
            self.says(
                r"\bstill (?:is|going|happening|ongoing)\b|\bsince(?: then\b| ?[,.;?!]|$)"
                r"|\b(?:not|hasn'?t|never) recovered|[没未]有?恢复|还在|仍然"
            )
        )

    def looks_back(self, mention: Mention) -> bool:
        """Whether the time's clause tells how things were: "it was peachy yesterday"."""
        clause = self.text[slice(*self._bounds(mention.clause))]
        return bool(re.search(_PAST_TENSE, clause))

    def stands_apart(self, mention: Mention) -> bool:
        """Whether unknown words tell of the time, while another clause tells of the trouble."""
        clause = self.text[slice(*self._bounds(mention.clause))]
        has_trouble = any(mark.role is Role.TROUBLE for mark in self._marks)
        has_words = re.search(rf"{_PAST_TENSE}|\b(?:it|all|everything|things)\b", clause)
        return mention.role is Role.UNMARKED and has_trouble and bool(has_words)

    def _before(self, position: int) -> str:
        return self.text[max(0, position - 60) : position]

    def _find_marks(self) -> Iterator[_Mark]:
        # Compiling is the main cost, so only the marks whose first letters occur are searched for.
        found = [
            _Mark(*match.span(), role)
            for role, marks in _MARKS.items()
            for mark, first_letters in re.findall(_ONE_MARK, marks, re.MULTILINE)
            if first_letters in self.text
            for match in re.finditer(_bounded(mark), self.text, re.ASCII)
        ]
        end = 0
        for mark in sorted(found, key=lambda mark: (mark.start, -mark.end)):
            if mark.start >= end and (role := self._in_context(mark)):
                end = mark.end
                yield mark._replace(role=role)

    def _in_context(self, mark: _Mark) -> Role | None:
        """Return what a mark means among its neighbours, as in "not fine" and "fine again"."""
        before, after = self._before(mark.start), self.text[mark.end : mark.end + 20]
        is_well = mark.role in (Role.FINE, Role.RECOVERY)
        if any(word in before for word in _NEGATIONS) and re.search(_NEGATION, before):
            is_general = re.fullmatch(_ANY_TROUBLE, self.text[mark.start : mark.end])
            return Role.TROUBLE if is_well else Role.FINE if is_general else Role.PARTLY_FINE
        if mark.role is not Role.FINE:
            return mark.role
        is_filler = mark.start == 0 and re.match(_INTERJECTION, self.text)
        is_said_of_it = before.endswith(("was ", "were ")) or self.text.endswith("ed", 0, mark.end)
        is_adjective = not is_said_of_it and re.match(_NOUN, after)
        if is_filler or is_adjective or before.endswith(_NO_PRAISE):
            return None
        return Role.RECOVERY if after.startswith(" again") else Role.FINE

    def _clause(self, position: int) -> int:
        return bisect_right(self._breaks, position)

    def _bounds(self, clause: int) -> tuple[int, int]:
        start = self._breaks[clause - 1] if clause else 0
        return start, self._breaks[clause] if clause < len(self._breaks) else len(self.text)

    def _beside(self, start: int, end: int, clause: int) -> tuple[_Mark | None, _Mark | None]:
        """Return the clause's nearest mark on each side, if no other time stands in between."""
        first, last = self._bounds(clause)
        first = max(first, self.text.rfind(TIME, first, start))
        last = found if (found := self.text.find(TIME, end, last)) >= 0 else last
        before = (mark for mark in reversed(self._marks) if first <= mark.start < start)
        after = (mark for mark in self._marks if end <= mark.start < last)
        return next(before, None), next(after, None)

    def _split(self, phrase: Phrase) -> list[Phrase]:
        """Cut a phrase that runs across two clauses: "fine at 9, at 10 it broke"."""
        before, after = self._beside(phrase.start, phrase.end, self._clause(phrase.start))
        contrasts = bool(before and after and before.role is not after.role)
        was_fine = bool(before and before.role is Role.FINE)  # "fine yesterday, today not"
        tokens = phrase.tokens
        times = [at for at, token in enumerate(tokens) if not token.connective]
        cuts = []
        for left, right in pairwise(times[:_MAX_TOKENS]):
            between = {token.connective for token in tokens[left + 1 : right]}
            if between & _JOINS or Connective.BETWEEN in phrase.values:
                continue
            gap = self._folded.text[tokens[left].end : tokens[right].start]
            is_now = Keyword.NOW in (*tokens[left].values, *tokens[right].values)
            repeats = _repeats(tokens[:right], tokens[right])
            # In "at 22:05 after Monday's deploy", the day is the deploy's.
            is_of_event = self._folded.text.startswith("'s ", tokens[right].end)
            if is_of_event and Connective.SINCE in between and _is_exact(tokens[left].values[0]):
                self._breaks = sorted([*self._breaks, tokens[left].end])
                return list(filter(None, map(phrase_of, (tokens[: left + 1], tokens[right:]))))
            if contrasts and ("," in gap or Connective.AND in between):
                cuts.append((0, left))
            elif is_now or (repeats and (contrasts or (was_fine and "," in gap))):
                cuts.append((1, left))
        if not cuts:
            return [phrase]
        at = min(cuts)[1] + 1
        self._breaks = sorted([*self._breaks, tokens[at - 1].end])
        return list(filter(None, (phrase_of(tokens[:at]), phrase_of(tokens[at:]))))

    def _in_clause(self, clause: int, phrases: list[Phrase]) -> Iterator[Mention]:
        taken: tuple[_Mark, bool] | None = None  # a mark that followed its time
        for phrase in phrases:
            before, after = self._beside(phrase.start, phrase.end, clause)
            # In "2 hours after the deploy" and 发布后两小时, the mark is what it counts from.
            if phrase.offset and not phrase.offset.looks_back:
                after = None
            elif phrase.offset and before and before.end == phrase.start:
                before = None
            is_exact = any(map(_is_exact, phrase.values))
            # "21:00 fine 22:05 broken" has each mark after its time, and so has Chinese.
            if after and (
                not before
                or taken == (before, is_exact)
                or not self.text[after.start].isascii()
                or self._describes(phrase, after)
            ):
                before, taken = after, (after, is_exact)
            mark = before or self._mark_next_door(clause)
            yield Mention(phrase, self._role(mark) if mark else Role.UNMARKED, clause)

    def _describes(self, phrase: Phrase, mark: _Mark) -> bool:
        """Whether the time is part of the mark's name: "the 14:00 deploy", "Friday's release"."""
        gap = self.text[phrase.end : mark.start]
        has_article = "the " in self._folded.text[phrase.start : phrase.end]
        return gap.startswith("'s ") or (has_article and gap == " " and mark.role is Role.CHANGE)

    def _mark_next_door(self, clause: int) -> _Mark | None:
        """Return the mark for a time that stands alone: "yesterday at 9, all was fine"."""
        if self.text[slice(*self._bounds(clause))].strip(f"{TIME} ,()"):
            return None
        for other in (clause - 1, clause + 1):
            if 0 <= other <= len(self._breaks):
                start, end = self._bounds(other)
                marks = [mark for mark in self._marks if start <= mark.start < end]
                if marks and TIME not in self.text[start:end]:
                    return marks[-1 if other < clause else 0]
        return None

    def _role(self, mark: _Mark) -> Role:
        if mark.role not in (Role.FINE, Role.PARTLY_FINE, Role.RECOVERY):
            return mark.role
        start, end = self._bounds(self._clause(mark.start))
        clause = self.text[start:end].lstrip(",;?!.(")
        if re.search(_ASKS, clause):
            return Role.NOTICED
        if mark.role is Role.RECOVERY:
            return mark.role
        # "Checkout ok last night?" and "how many were healthy at 9" contrast it with nothing.
        is_alone = all(
            other == mark or other.role in (Role.FINE, Role.CHANGE) for other in self._marks
        )
        is_told = re.search(_STATES, clause) and not re.match(r" ?(?:how|wh[ayi])", clause)
        is_weak = re.search(_ONE_SIGNAL, clause) or (is_alone and not is_told)
        return Role.PARTLY_FINE if is_weak else mark.role


def _bounded(mark: str) -> str:
    """Keep an English mark from matching inside a word, or a name such as `release-bot`."""
    return rf"(?<![\w/-]){mark}(?![\w/-])" if mark.isascii() else mark


def _is_exact(value: Value) -> bool:
    return isinstance(value, Clock | Epoch | Ago) or value is Keyword.NOW


def _repeats(earlier: list[Token], token: Token) -> bool:
    """Whether the token gives a second day, or a second time of day."""
    values = [value for other in earlier for value in other.values]
    if isinstance(token.values[0], Day):
        return any(isinstance(value, Day) for value in values)
    return _is_exact(token.values[0]) and any(map(_is_exact, values))
