"""The investigator's last report, and which part of it a question asks about."""

import re
import unicodedata
from enum import Enum, auto

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.state import CurrentSubject, Turn
from opsagent.domain.model import Model
from opsagent.domain.report import Report
from opsagent.domain.signals import LOG_SIGNALS, Signal
from opsagent.supervisor.topic import is_operational
from opsagent.timeparse.parse import without_times

_SIGNALS_BY_WORD = {
    r"\b(?:latenc|slow|p\d\d)|延迟|耗时|慢": {Signal.LATENCY},
    r"\b(?:error|fail|5xx)|错|失败": {Signal.ERRORS, Signal.LOG_ERRORS},
    r"\b(?:traffic|load|requests|qps|surge)|流量|负载|请求量": {Signal.TRAFFIC},
    r"\b(?:cpu|throttl)": {Signal.CPU},
    r"\b(?:memory|heap|oom|gc\b)|内存": {Signal.MEMORY},
    r"\b(?:pool|connection|database|db\b)|连接|数据库": {Signal.CONNECTION_POOL},
    r"\b(?:logs?\b|exception)|日志": set(LOG_SIGNALS),
}

_MAX_IDS = 20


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


def _pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


_EVIDENCE_IDS = _pattern(r"(?<![\w./-])e(\d{1,4})(?: ?(?:[-–~到至]|to) ?e?(\d{1,4}))?(?![\w-])")
_ASKS_TO_SHOW = _pattern(
    r"\b(?:show|see|open|explain|what(?: is|'s| about| does)|evidence)\b|看|显示|证据|什么"
)
# Questions that make sense only if there is a report.
_REPORT_TOPICS = {
    Topic.RULED_OUT: _pattern(
        r"\brul(?:e|ed|ing)\b.{0,30}\bout\b|\b(?:you|was|were) (?:exclude|eliminate)d?\b"
        r"|\bwhat else\b|\b(?:other|alternative) (?:suspect|cause|explanation)s?\b"
        r"|排除|(?:其他|别的)的?(?:可能|原因)"
    ),
    Topic.CERTAINTY: _pattern(
        r"\b(?:how|you) (?:\w+ )?(?:sure|certain|confident)\b|\bconfidence\b"
        r"|确定吗|多确定|你确定|把握|置信|可信|靠谱"
    ),
    Topic.REASONS: _pattern(
        r"\b(?:why|what makes|how) (?:do |did |would |can )?you\b|\byour (?:reason|evidence)"
        r"|\b(?:the|what|any|which) (?:evidence|proof|reasoning)\b|\bbased on what\b|\bprove it\b"
        r"|(?:这么|这样|那么)(?:认为|说|判断|觉得|想)|你.{0,4}(?:认为|觉得|判断|知道|得出)|依据|证据|理由|凭什么"
    ),
    Topic.GAPS: _pattern(
        r"\b(?:could|did)(?:n't you| you not) (?:see|check)\b|\bblind spots?\b|\b(?:any|the) gaps\b"
        r"|盲区|没(?:看|查)到"
    ),
}
# Questions that may also start an investigation: "what changed in checkout last night?".
_INCIDENT_TOPICS = {
    Topic.ACTIONS: _pattern(
        r"\bwhat (?:\w+ )?(?:should|do|can|shall|must) (?:i|we) do\b|\bwhat to do\b|\bnext steps?\b"
        r"|\bwhat(?:'s| is)? (?:now|next|the fix)\b|\bhow (?:\w+ ){1,2}(?:fix|mitigate|stop)\b"
        r"|\bshould (?:i|we) (?:roll ?back|restart|revert)\b|\brecommend\w*|\bsuggest\w*"
        r"|怎么办|(?:怎么|如何)(?:做|修复?|处理|解决)|该做什么|下一步|建议|要不要回滚|要回滚吗"
    ),
    Topic.CHANGES: _pattern(
        r"\b(?:what|anything) (?:\w+ )?changed?\b|\bchanges\b|\bdeploy\w*|\breleas\w+|\brollouts?\b"
        r"|\brolled out\b|变更|发布|部署|上线|发版|改了什么|改动"
    ),
    Topic.TIMELINE: _pattern(
        r"\btime ?line\b|\b(?:sequence|order) of events\b|\bhow long\b"
        r"|\bwhen did (?:\S+ ){1,3}(?:start|begin|end|stop|recover|happen)\b"
        r"|时间线|时间轴|经过|(?:什么时候|何时|几点)(?:开始|恢复|结束|发生)|持续了?多"
    ),
    Topic.IMPACT: _pattern(r"\bimpact\w*|\baffected\b|\bblast radius\b|\bhow bad\b|影响"),
    Topic.SUMMARY: _pattern(
        r"\bsum(?:mar\w+| it up| up)|\brecap\b|\btl;?dr\b|\bconclusion\b|总结|结论"
    ),
}
_FILLER = _pattern(
    r"\b(?:what|which|who|was|were|is|are|has|have|been|there|the|a|an|any|anything|it|this|that"
    r"|and|or|so|ok|now|then|next|first|me|us|i|we|you|do|did|show|give|tell|please|about|of|last"
    r"|s|recent|recently|can)\b|[我们你该应要有没是了的吗呢吧那这它个给看下一请过最近现在什么哪些]|[^\w\u4e00-\u9fff]"
)
_BARE_WHY = _pattern(
    r"(?:and |but |so )?(?:why(?: so| is that| did (?:it|that|this) happen)?|how come|explain"
    r"|what caused (?:it|that|this)|那?为什么呢?|为啥|什么原因|解释一下)\W*"
)
_STARTS_INVESTIGATION = _pattern(
    r"\b(?:investigate|diagnose|look into|check|again|still|wrong|happening|going on)\b"
    r"|\bwhy\b(?! not\b)|\bwhat (?:happened|broke)\b"
    r"|排查|调查|查一下|看看|重新|再查|还在|为什么(?!不是)|为啥|怎么了|怎么回事"
)
_ASKS_FURTHER = _pattern(
    r"\b(?:(?:could|might|can|may|is|isn't|was|wasn't) (?:it|this|that) (?:be|the|a|an|not|just|"
    r"because|caused|due|really)|why not|what about|how about|too|also|as well|involved|related"
    r"|explain|mean|report|instead)\b|^(?:and |but |so )?(?:did|was|were|which|how (?:many|much))\b"
    r"|会不会|是不是|可能是|有关|为什么不是|也|解释|意思|报告|哪个|哪些"
)
_ANOTHER_CAUSE = _pattern(r"那?(?:会不会是|可能是|有没有可能)")
PRESENT = _pattern(r"\b(?:now|still|again|currently|at the moment)\b|现在|目前|还在|还是|仍")


class LastReport(Model):
    report: Report
    rolling: bool = False  # its window ends now, so a follow-up needs a new window

    @property
    def subject(self) -> CurrentSubject:
        report, scope = self.report, self.report.scope
        first = report.suspects[0] if report.suspects else None
        return CurrentSubject(
            services=(first.who,) if first else scope.services,
            start=scope.start,
            end=scope.end,
            kind=first.kind if first else None,
            incident=report.id,
        )

    def names(self, turn: Turn) -> ServiceNames:
        """Return the service names in the report, without asking a server."""
        report = self.report
        bare_names = {fact.who: fact.service for fact in report.evidence}
        bare_names |= {suspect.who: suspect.service for suspect in report.suspects}
        return ServiceNames(
            {*bare_names, *report.scope.services}, turn.backend.settings.aliases, bare_names
        )


class InvestigatorMemory(Model):
    case: LastReport | None = None
    unclear: str | None = None  # the question that the role has just asked back about


def topic_of(turn: Turn, last: LastReport | None) -> Topic | None:
    """Return the topic that the question asks about, or None if it needs a new investigation."""
    text = normalise_question(turn.question)
    # "Why does checkout log E1001?" names an error code, not a fact.
    if _EVIDENCE_IDS.search(text) and (_ASKS_TO_SHOW.search(text) or _is_bare(_EVIDENCE_IDS, text)):
        return Topic.EVIDENCE
    if topic := next(
        (topic for topic, words in _REPORT_TOPICS.items() if words.search(text)), None
    ):
        # As a first question, "why do you think checkout is slow?" asks for an investigation.
        return topic if last or not is_operational(text, names_a_service=False) else None
    timeless = PRESENT.sub(" ", text)
    if without_times(timeless) != timeless:
        return None
    if _BARE_WHY.fullmatch(text):
        subject = turn.focus.subject
        moved_on = subject.services and not (last and last.subject == subject)
        return None if moved_on else Topic.REASONS
    for topic, words in _INCIDENT_TOPICS.items():
        if words.search(text):
            fits = _is_bare(words, text) or (last and _is_covered(turn, last, topic))
            return topic if fits else None
    if not last or _STARTS_INVESTIGATION.search(text) or PRESENT.search(text):
        return None
    names = last.names(turn)
    if names.unknown_in(text) or (turn.step.follows_up and not _names_only_a_signal(turn, last)):
        return None
    return Topic.OTHER if turn.step.follows_up or _ASKS_FURTHER.search(text) else None


def refers_to_report(question: str) -> bool:
    """Tell whether a question such as "what should I do?" is about the report just given."""
    text = normalise_question(question)
    advice = _INCIDENT_TOPICS[Topic.ACTIONS]
    return bool(_ANOTHER_CAUSE.match(text) or (advice.search(text) and _is_bare(advice, text)))


def ids_in(question: str) -> list[str]:
    """Return the evidence ids in a question. "E1, e4-E6" gives four."""
    numbers: list[int] = []
    for first, last in _EVIDENCE_IDS.findall(normalise_question(question)):
        low, high = sorted((int(first), int(last or first)))
        numbers += range(low, high + 1)[:_MAX_IDS]
    return [f"E{number}" for number in dict.fromkeys(numbers)][:_MAX_IDS]


def signals_in(words: str) -> set[Signal]:
    matches = (
        signals
        for pattern, signals in _SIGNALS_BY_WORD.items()
        if re.search(pattern, words, re.I | re.A)
    )
    return set().union(*matches)


def normalise_question(question: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", question).replace("’", "'").lower().split())


def _is_bare(words: re.Pattern[str], text: str) -> bool:
    """Tell whether the text has nothing but these words and filler."""
    return not _FILLER.sub("", words.sub(" ", text))


def _is_covered(turn: Turn, last: LastReport, topic: Topic) -> bool:
    """Tell whether the report covers the question. One on checkout does not cover search."""
    text, names, report = normalise_question(turn.question), last.names(turn), last.report
    if _STARTS_INVESTIGATION.search(text) or names.unknown_in(text):
        return False
    troubled = {name for suspect in report.suspects for name in (suspect.who, *suspect.affects)}
    return topic is Topic.CHANGES or set(names.named_in(text, plurals=False)) <= troubled


def _names_only_a_signal(turn: Turn, last: LastReport) -> bool:
    """Tell "and memory?", which is about the report, from "and payments?", which is not."""

    return bool(signals_in(turn.question)) and not last.names(turn).named_in(turn.question)
