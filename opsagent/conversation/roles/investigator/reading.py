"""Whether a question is about the last report, and about which part of it."""

import re
import unicodedata
from enum import Enum, auto

from opsagent.conversation.roles.investigator.case import LastReport
from opsagent.conversation.turn import Turn
from opsagent.supervisor.scope import is_operational
from opsagent.timeparse.parse import without_times


class Topic(Enum):
    EVIDENCE = auto()
    RULED_OUT = auto()
    CERTAINTY = auto()
    REASONS = auto()
    ACTIONS = auto()
    CHANGES = auto()
    TIMELINE = auto()
    IMPACT = auto()
    GAPS = auto()
    SUMMARY = auto()
    OTHER = auto()


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


_IDS = _words(r"(?<![\w./-])e(\d{1,4})(?: ?(?:[-–~到至]|to) ?e?(\d{1,4}))?(?![\w-])")
_SHOWS = _words(
    r"\b(?:show|see|open|explain|what(?: is|'s| about| does)|evidence)\b|看|显示|证据|什么"
)
_MAX_IDS = 20
# These make no sense without a report.
_OF_A_REPORT = {
    Topic.RULED_OUT: _words(
        r"\brul(?:e|ed|ing)\b.{0,30}\bout\b|\b(?:you|was|were) (?:exclude|eliminate)d?\b"
        r"|\bwhat else\b|\b(?:other|alternative) (?:suspect|cause|explanation)s?\b"
        r"|排除|(?:其他|别的)的?(?:可能|原因)"
    ),
    Topic.CERTAINTY: _words(
        r"\b(?:how|you) (?:\w+ )?(?:sure|certain|confident)\b|\bconfidence\b"
        r"|确定吗|多确定|你确定|把握|置信|可信|靠谱"
    ),
    Topic.REASONS: _words(
        r"\b(?:why|what makes|how) (?:do |did |would |can )?you\b|\byour (?:reason|evidence)"
        r"|\b(?:the|what|any|which) (?:evidence|proof|reasoning)\b|\bbased on what\b|\bprove it\b"
        r"|(?:这么|这样|那么)(?:认为|说|判断|觉得|想)|你.{0,4}(?:认为|觉得|判断|知道|得出)|依据|证据|理由|凭什么"
    ),
    Topic.GAPS: _words(
        r"\b(?:could|did)(?:n't you| you not) (?:see|check)\b|\bblind spots?\b|\b(?:any|the) gaps\b"
        r"|盲区|没(?:看|查)到"
    ),
}
# These may also open an investigation: "what changed in checkout last night?".
_OF_TROUBLE = {
    Topic.ACTIONS: _words(
        r"\bwhat (?:\w+ )?(?:should|do|can|shall|must) (?:i|we) do\b|\bwhat to do\b|\bnext steps?\b"
        r"|\bwhat(?:'s| is)? (?:now|next|the fix)\b|\bhow (?:\w+ ){1,2}(?:fix|mitigate|stop)\b"
        r"|\bshould (?:i|we) (?:roll ?back|restart|revert)\b|\brecommend\w*|\bsuggest\w*"
        r"|怎么办|(?:怎么|如何)(?:做|修复?|处理|解决)|该做什么|下一步|建议|要不要回滚|要回滚吗"
    ),
    Topic.CHANGES: _words(
        r"\b(?:what|anything) (?:\w+ )?changed?\b|\bchanges\b|\bdeploy\w*|\breleas\w+|\brollouts?\b"
        r"|\brolled out\b|变更|发布|部署|上线|发版|改了什么|改动"
    ),
    Topic.TIMELINE: _words(
        r"\btime ?line\b|\b(?:sequence|order) of events\b|\bhow long\b"
        r"|\bwhen did (?:\S+ ){1,3}(?:start|begin|end|stop|recover|happen)\b"
        r"|时间线|时间轴|经过|(?:什么时候|何时|几点)(?:开始|恢复|结束|发生)|持续了?多"
    ),
    Topic.IMPACT: _words(r"\bimpact\w*|\baffected\b|\bblast radius\b|\bhow bad\b|影响"),
    Topic.SUMMARY: _words(
        r"\bsum(?:mar\w+| it up| up)|\brecap\b|\btl;?dr\b|\bconclusion\b|总结|结论"
    ),
}
_FILLER = _words(
    r"\b(?:what|which|who|was|were|is|are|has|have|been|there|the|a|an|any|anything|it|this|that"
    r"|and|or|so|ok|now|then|next|first|me|us|i|we|you|do|did|show|give|tell|please|about|of|last"
    r"|s|recent|recently|can)\b|[我们你该应要有没是了的吗呢吧那这它个给看下一请过最近现在什么哪些]|[^\w\u4e00-\u9fff]"
)
_BARE_WHY = _words(
    r"(?:and |but |so )?(?:why(?: so| is that| did (?:it|that|this) happen)?|how come|explain"
    r"|what caused (?:it|that|this)|那?为什么呢?|为啥|什么原因|解释一下)\W*"
)
_OPENS_ONE = _words(
    r"\b(?:investigate|diagnose|look into|check|again|still|wrong|happening|going on)\b"
    r"|\bwhy\b(?! not\b)|\bwhat (?:happened|broke)\b"
    r"|排查|调查|查一下|看看|重新|再查|还在|为什么(?!不是)|为啥|怎么了|怎么回事"
)
_ASKS_ON = _words(
    r"\b(?:(?:could|might|can|may|is|isn't|was|wasn't) (?:it|this|that) (?:be|the|a|an|not|just|"
    r"because|caused|due|really)|why not|what about|how about|too|also|as well|involved|related"
    r"|explain|mean|report|instead)\b|^(?:and |but |so )?(?:did|was|were|which|how (?:many|much))\b"
    r"|会不会|是不是|可能是|有关|为什么不是|也|解释|意思|报告|哪个|哪些"
)
_ANOTHER_CAUSE = _words(r"那?(?:会不会是|可能是|有没有可能)")
PRESENT = _words(r"\b(?:now|still|again|currently|at the moment)\b|现在|目前|还在|还是|仍")


def folded(question: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", question).replace("’", "'").lower().split())


def ids_in(question: str) -> list[str]:
    """'E1, e4-E6' gives four."""
    numbers: list[int] = []
    for first, last in _IDS.findall(folded(question)):
        low, high = sorted((int(first), int(last or first)))
        numbers += range(low, high + 1)[:_MAX_IDS]
    return [f"E{number}" for number in dict.fromkeys(numbers)][:_MAX_IDS]


def leans_on_a_report(question: str) -> bool:
    """Right after an investigation, "what should I do?" asks for its advice, and no runbook."""
    text = folded(question)
    advice = _OF_TROUBLE[Topic.ACTIONS]
    return bool(_ANOTHER_CAUSE.match(text) or (advice.search(text) and _is_bare(advice, text)))


def topic_of(turn: Turn, case: LastReport | None) -> Topic | None:
    """None where it takes a new investigation."""
    text = folded(turn.question)
    # "Why does checkout log E1001?" names an error, and no evidence.
    if _IDS.search(text) and (_SHOWS.search(text) or _is_bare(_IDS, text)):
        return Topic.EVIDENCE
    if topic := next((one for one, words in _OF_A_REPORT.items() if words.search(text)), None):
        # As a first question, "why do you think checkout is slow?" asks for an investigation.
        return topic if case or not is_operational(text, names_a_service=False) else None
    timeless = PRESENT.sub(" ", text)
    if without_times(timeless) != timeless:
        return None
    if _BARE_WHY.fullmatch(text):
        subject = turn.focus.subject
        moved_on = subject.services and not (case and case.subject == subject)
        return None if moved_on else Topic.REASONS
    for topic, words in _OF_TROUBLE.items():
        if words.search(text):
            fits = _is_bare(words, text) or (case and _is_covered(turn, case, topic))
            return topic if fits else None
    if not case or _OPENS_ONE.search(text) or PRESENT.search(text):
        return None
    names = case.names(turn)
    if names.unknown_in(text) or (turn.leg.follows_up and not _measure_alone(turn, case)):
        return None
    return Topic.OTHER if turn.leg.follows_up or _ASKS_ON.search(text) else None


def _is_bare(words: re.Pattern[str], text: str) -> bool:
    return not _FILLER.sub("", words.sub(" ", text))


def _is_covered(turn: Turn, case: LastReport, topic: Topic) -> bool:
    """ "Search is down, what do I do?" is no question about a report on checkout."""
    text, names, report = folded(turn.question), case.names(turn), case.report
    if _OPENS_ONE.search(text) or names.unknown_in(text):
        return False
    troubled = {name for one in report.suspects for name in (one.who, *one.affects)}
    return topic is Topic.CHANGES or set(names.named_in(text, plurals=False)) <= troubled


def _measure_alone(turn: Turn, case: LastReport) -> bool:
    """ "And memory?" asks about the report, where "and payments?" asks for another."""
    from opsagent.conversation.roles.investigator.finding import signals_in

    return bool(signals_in(turn.question)) and not case.names(turn).named_in(turn.question)
