"""The investigator's last report, and which part of it a question asks about."""

import re
import unicodedata
from enum import Enum, auto

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.proposed_cause import names_a_cause, names_a_component
from opsagent.conversation.state import CurrentSubject, Turn, WindowChoice
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.model import Model
from opsagent.domain.report import Report
from opsagent.domain.signals import LOG_SIGNALS, Signal
from opsagent.supervisor.topic import is_complaint, is_operational
from opsagent.timeparse.grammar import AskedTime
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
    PREVENTION = auto()
    PROPOSED_CAUSE = auto()
    CHANGES = auto()
    LOGGED_BEFORE = auto()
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
        r"|(?:这么|这样|那么)(?:认为|说|判断|觉得|想)|你.{0,4}(?:认为"
        r"|觉得|判断|知道|得出)|依据|证据|理由|凭什么"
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
        r"|\b(?:should|do|shall|must) (?:i|we) (?:need to "
        r"|have to )?(?:roll ?back|restart|revert)\b"
        r"|\brecommend\w*|\bsuggest\w*|\bwhat would (?:you do|fix|help)\b|\baction items?\b"
        r"|\b(?:would|will) (?:\S+ ){1,6}(?:help|fix (?:it|this|that))\b"
        r"|怎么办|(?:怎么|如何)(?:做|修复?|处理|解决)|该做什么|下一步|建议|要不要回滚|要回滚吗"
    ),
    Topic.CHANGES: _pattern(
        r"\b(?:what|anything) (?:\w+ )?changed?\b|\bchanges\b|\bdeploy\w*"
        r"|\breleas\w+|\bshipped\b|\brollouts?\b"
        r"|\brolled out\b|变更|发布|部署|上线|发版|改了什么|改动"
    ),
    Topic.TIMELINE: _pattern(
        r"\btime ?line\b|\b(?:sequence|order) of events\b"
        r"|\bhow long\b|\bhow did it (?:recover|end)\b"
        r"|\bwhen did (?:\S+ ){1,3}(?:start|begin|end|stop|recover|happen)\b"
        r"|时间线|时间轴|经过|(?:什么时候|何时|几点)(?:开始|恢复|结束|发生)|持续了?多"
    ),
    Topic.IMPACT: _pattern(
        r"\bimpact\w*|\baffect(?:s|ed)?\b|\bblast radius\b|\bhow (?:bad|serious|severe)\b"
        r"|\b(?:which|what|one|all|every|some) (?:tenant|region|customer|user|route|endpoint)s?\b"
        r"|哪[个些](?:租户|地区|区域|客户|用户|接口)"
        r"|\b(?:is|was) (?:that|this) (?:bad|serious)\b"
        r"|\b(?:users|customers) (?:notice|feel)|影响"
    ),
    Topic.SUMMARY: _pattern(
        r"\bsum(?:mar\w+| it up| up)|\brecap\b|\btl;?dr\b|\bconclusion\b|总结|结论"
        r"|\b(?:should|do|can) (?:i|we) tell\b|\b(?:write|draft) .{0,20}update\b"
    ),
}
_LOGGED_BEFORE = _pattern(
    r"\b(?:log(?:s|ged|ging)?|lines?)\b.{0,30}"
    r"\b(?:before(?:hand)?|prior to|ahead of|lead(?:ing)? up to)"
    r"(?: (?:it|that|this|then|the (?:incident|outage|onset|errors|failures?|trouble)))?"
    r"(?: (?:began|started|broke|failed|happened))?\W*$|\b(?:rare|unusual) (?:log )?lines?\b"
    r"|(?:之前|出事前|故障前).{0,12}(?:日志|打印了|记录了)"
)
_PREVENTION = _pattern(
    r"\b(?:prevent\w*|avoid\w*|re-?o?c?curr?(?:s|ence)?|next time|in (?:the )?future|for good"
    r"|long[- ]term|permanent\w*|guard against|harden\w*|learn from"
    r"|follow-?ups?(?= |\?|$)(?! on))\b"
    r"|\b(?:stop|keep|sure|ensure|so|never|will|would|could|can|might"
    r"|going to|likely|risk|chances?)\b"
    r".{0,50}\b(?:(?:happen|occur)\w* again|(?:from|ever) happening|com(?:e|es|ing) back|repeat\w*)"
    r"|\b(?:stop|keep|never|(?:so|sure|ensure)\b.{0,30}(?:n't|\bnot))\b.{0,50}\bagain\b"
    r"|\b(?:catch|caught|detect|notice|spot)\w* .{0,20}(?:earlier|sooner|faster)\b"
    r"|\b(?:alerts?|monitoring) (?:should|could|do) (?:i|we) (?:add|set|need)"
    r"|避免|防止|预防|杜绝|根治|复发|长期|下次|(?:不|会)再次?(?:发生|出现|出)"
)
# Ways to put a cause forward. The first makes sense with any cause, the second with a known one.
_PROPOSES_ANYTHING = _pattern(
    r"(?<!else )(?<!what )\b(?:could|might|can|may) (?:it|this|that) (?:\w+ )?(?:be|have been)\b"
    r"|^\W*(?:(?:and|but|so|or) )?(?:is|was|are|were|did|does|do"
    r"|could|might|can|has)(?:n't)? .{0,60}"
    r"\b(?:to blame|at fault|involved|responsible|related|to do with|a factor|contribut\w+"
    r"|play (?:a|any) (?:part|role)|because of|due to|behind (?:it|this"
    r"|that)|caus(?:e|ed|ing)|trigger(?:ed)?"
    r"|the (?:culprit|problem|issue|reason|bottleneck))\b"
    r"|会不会是|可能是|有没有可能|(?:是不是|是).{1,20}(?:的(?:问题"
    r"|锅|原因)|导致|引起|造成)的?[吗么吧]"
    r"|是不是.{1,20}(?:的(?:问题|锅|原因)|导致|引起|造成)|[跟和与].{1,20}有(?:没有)?关"
)
_PROPOSES = _pattern(
    r"\b(?:is|was)(?:n't)? (?:it|this|that)\b|\bit(?:'s| is| was)(?: not|n't)? |\b(?:think|blame)\b"
    r"|^\W*(?:maybe|perhaps|probably|surely|not|any chance|(?:i|we) (?:suspect|bet))\b"
    r"|\b(?:why not|(?:sounds|smells|looks) like|ruled? .{0,30}out|explain (?:it|this|that))\b"
    r"|\b(?:did|have) you (?:check|consider|look)|\b(?:is|was) the \w+ from\b|是不是|不是|难道|排除"
)
_FILLER = _pattern(
    r"\b(?:what|which|who|was|were|is|are|has|have|been|there|the|a|an|any|anything|it|this|that"
    r"|and|or|so|ok|now|then|next|first|me|us|i|we|you|do|did|show|give|tell|please|about|of|last"
    r"|s|recent|recently|can)\b"
    r"|[我们你该应要有没是了的吗呢吧那这它个给看下一请过最近现在什么哪些]|[^\w\u4e00-\u9fff]"
)
_BARE_WHY = _pattern(
    r"(?:and |but |so )?(?:why(?: so| is that| did (?:it|that|this) happen)?|how come|explain"
    r"|(?:tell me |any )?more(?: details?)?|elaborate|详细说说"
    r"|what caused (?:it|that|this)|那?为什么呢?|为啥|什么原因|解释一下)\W*"
)
_ORDERS_INVESTIGATION = _pattern(
    r"(?<!did you )\b(?:investigate|diagnose|troubleshoot|(?:look"
    r"|dig) (?:into|at)|(?:re-?)?check)\b"
    r"|排查|调查|查一下|看看|重新|再查|分析"
)
_ASKS_WHY = _pattern(
    r"\bwhy\b(?! not\b)|\bwhat (?:\w+ )?(?:happened|broke|went wrong|caused|triggered)\b"
    r"|\bwhat(?:'s| is| was) the (?:root )?(?:cause|reason|problem)|\broot cause\b"
    r"|为什么(?!不是)|为啥|怎么了|怎么回事|原因|根因"
)
_QUESTION_OPENING = _pattern(
    r"\W*(?:(?:and|but|so|ok)\W+)?(?:wh(?:at|o|y|en|ere|ich)|how|is|are|was|were|did|does|do|has"
    r"|have|could|would|should|will|can)\b.? ?\w"
)
_QUESTION_MARKS = _pattern(r"[?吗呢么]\W*$|什么|哪|怎么|多少|是不是|有没有")
# What any trouble may be said to do. These words name no service and no other trouble.
_TROUBLE_WORDS = _pattern(
    r"\b(?:high|full|bad|up|out|ran|run|happen|exhausted|spike|jump|rise|all|many|much|real|actual"
    r"|exactly|really|incident|outage|service|some|any|go|get|got"
    r"|suddenly|start|break|time|timing)\w*\b"
    r"|服务|这么|那么|会|到底|根本|故障|满|高|发生|出现|导致|耗尽"
)
_SUBJECT = _pattern(r"\W*(?:(?:and|but|so) )?(?:was|were|did|is|are) (?:the )?([a-z][\w-]*)")
PAST = _pattern(
    r"\b(?:was|were|did|had)(?:n't)?\b|\b(?:happened|broke|went|caused|triggered|involved)\b"
    r"|当时|那时|期间|(?<!怎么)(?<![好复挂崩慢])了(?![吗没])"
)
# How things are, as opposed to what happened. Chinese has no tense, so these name the state.
_ASKS_STATE = _pattern(
    r"\b(?:status|(?:un)?health\w*|wrong|happening|going on|ok|okay|fine|alright|good|normal|stable"
    r"|fixed|resolved|recover(?:ed|ing)|better|back|working|doing|broken|down|failing|problems?"
    r"|issues|unusual|(?:over|up)\W*$)"
    r"(?!\w)|正常|健康|还好|没事|恢复了|好了|状态|怎么样|怎么了|有(?:没有)?(?:问题|异常)"
)
_ABOUT_THE_REPORT = _pattern(r"\b(?:mean|means|report|explain)\b|意思|解释|报告")
_SAYS_IT = _pattern(r"\b(?:it|this|that|again|repeat|the (?:incident|outage|same))\b|这|它|再|类似")
_HOW_TO = _pattern(
    r"\b(?:how|to|should|could|would|fix|solution|differently|change|better|in|for)\b"
    r"|怎么|怎样|如何|才能|以后|方案|措施|办法|做"
)
_WH = _pattern(r"\W*(?:how|what|when|which|who|why(?! not| isn| wasn))\b")
_PEOPLE = _pattern(r"\b(?:users|customers|people|clients|services)\b|用户|客户|服务")
_NO_TIME = _pattern(r"\bnext time\b|\bin (?:the )?future\b|\b(?:earlier|sooner)\W*$|下次|以后")
DURING_INCIDENT = _pattern(
    r"\b(?:during|in|over|throughout|for) (?:the|this|that) (?:whole )?(?:incident|outage)\b"
    r"|(?:故障|事故)(?:期间|时|中)|这次(?:故障|事故)"
)
PRESENT = _pattern(r"\b(?:now|still|again|currently|at the moment)\b|现在|目前|还在|还是|仍")


class LastReport(Model):
    report: Report
    rolling: bool = False  # its window ends now, so a follow-up needs a new window

    @property
    def subject(self) -> CurrentSubject:
        report, scope = self.report, self.report.scope
        first = report.suspects[0] if report.suspects else None
        dated = first if report.verdict is Verdict.INCIDENT else None  # a mere lead may be noise
        return CurrentSubject(
            services=(first.who,) if first else scope.services,
            start=scope.start,
            end=scope.end,
            kind=first.kind if first else None,
            incident=report.id,
            onset=dated.onset if dated else None,
            ended=dated.ended if dated else None,
        )

    @property
    def asked_time(self) -> AskedTime:
        return AskedTime(self.report.scope.window, self.report.scope.focus)

    @property
    def troubled(self) -> set[str]:
        return {name for one in self.report.suspects for name in (one.who, *one.affects)}

    def covers(self, subject: CurrentSubject) -> bool:
        """Tell whether the talk is still of this report's service and time."""
        scope, own = self.report.scope, self.subject
        earliest = min(scope.start, own.onset or scope.start) - 1
        return set(subject.services) <= set(own.services) and (
            earliest <= (subject.start or scope.start) and (subject.end or 0) <= scope.end + 1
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
    has_time = names_a_time(text)
    if last and not has_time and (topic := _follow_up_topic(text, turn, last)):
        return topic
    if topic := next(
        (topic for topic, words in _REPORT_TOPICS.items() if words.search(text)), None
    ):
        # As a first question, "why do you think checkout is slow?" asks for an investigation.
        return topic if last or not is_operational(text, names_a_service=False) else None
    if has_time:
        return None
    if _BARE_WHY.fullmatch(text):
        subject = turn.focus.subject
        moved_on = subject.services and not (last and last.covers(subject))
        return None if moved_on else Topic.REASONS
    topic = next((topic for topic, words in _INCIDENT_TOPICS.items() if words.search(text)), None)
    if topic and _is_bare(_INCIDENT_TOPICS[topic], text):
        return topic
    if not last or _needs_investigation(turn, last, topic):
        return None
    return topic or (Topic.REASONS if _ASKS_WHY.search(text) else Topic.OTHER)


def _follow_up_topic(text: str, turn: Turn, last: LastReport) -> Topic | None:
    """Return a topic that has a meaning only after a report."""
    names = last.names(turn)
    if asks_logged_before(text) and not _names_others(text, last, names):
        return Topic.LOGGED_BEFORE
    if _asks_prevention(text) and not _names_others(text, last, names):
        return Topic.PREVENTION
    if not PRESENT.search(text) and _proposes_cause(text, names, turn.step.follows_up):
        return Topic.PROPOSED_CAUSE
    return None


def _needs_investigation(turn: Turn, last: LastReport, topic: Topic | None) -> bool:
    """Tell whether the question says that it is about more than the report holds."""
    text, names, step = normalise_question(turn.question), last.names(turn), turn.step
    if PRESENT.search(text) or step.window is WindowChoice.PRESENT or names.unknown_in(text):
        return True
    if step.use_last_report is not None:
        return not step.use_last_report
    if _ORDERS_INVESTIGATION.search(text):
        return True
    if topic:  # a report on checkout has no advice for search
        return topic is not Topic.CHANGES and _names_others(text, last, names)
    named = names.named_in(text, plurals=step.follows_up or not _ASKS_WHY.search(text))
    if step.follows_up:  # "and memory?" is about the report, and "and payments?" is not
        return bool(named) or not signals_in(text)
    if _ABOUT_THE_REPORT.search(text):
        return False
    if _ASKS_WHY.search(text):
        # A named service in the present tense is a new complaint, even if it is the same service.
        return not (_explains(last, text, names) and last.covers(turn.focus.subject)) or bool(
            named and not PAST.search(text)
        )
    return _asks_anew(text, last, names)


def _asks_anew(text: str, last: LastReport, names: ServiceNames) -> bool:
    """Tell whether a question that asks for no reason is about another service or the present."""
    # In "was search slow?", search may be a service that the report does not have.
    subject = _SUBJECT.match(text)
    if (
        subject
        and _unknown_words(subject[1], names)
        and (signals_in(text) or _ASKS_STATE.search(text))
    ):
        return True
    if PAST.search(text):
        return False
    if not last.troubled:  # an old all-clear must not answer for the present
        return True
    # Only a complaint, or a question about a service or about how things are, means the present.
    named = names.named_in(text)
    return bool(named or _ASKS_STATE.search(text) or is_complaint(text) or not is_question(text))


def _explains(last: LastReport, text: str, names: ServiceNames) -> bool:
    """Tell whether a "why" is about the trouble that the report found, and about nothing else."""
    asked, moved = signals_in(text), {f.signal for f in last.report.evidence if f.abnormal}
    is_other = _names_others(text, last, names) or _unknown_words(_ASKS_WHY.sub(" ", text), names)
    return bool(last.troubled and (asked & moved or not asked) and not is_other)


def _unknown_words(text: str, names: ServiceNames) -> list[str]:
    """Return the words that are no filler, signal, cause or service of the report."""
    rest = _FILLER.sub(" ", _TROUBLE_WORDS.sub(" ", text.replace("-", "")))
    return [
        word
        for word in rest.split()
        if not (signals_in(word) or names_a_cause(word) or names.named_in(word))
    ]


def refers_to_report(question: str) -> bool:
    """Tell whether a question, such as "could it be DNS?", can only be about a report."""
    text = normalise_question(question)
    asks_of_it = _asks_prevention(text) and (
        _SAYS_IT.search(text) or _is_bare(_PREVENTION, _HOW_TO.sub(" ", text))
    )
    impact = _INCIDENT_TOPICS[Topic.IMPACT].search(text) and _PEOPLE.search(text)
    return not names_a_time(text) and bool(asks_of_it or impact or _proposes_cause(text))


def asks_logged_before(question: str) -> bool:
    """Tell whether a question asks what was logged as the trouble was about to begin."""
    text = normalise_question(question)
    asks_of_history = re.search(r"\b(?:ever|ha(?:s|ve)|how many|seen)\b|过[吗么没]|多少", text)
    return bool(_LOGGED_BEFORE.search(text)) and not (asks_of_history or names_a_time(text))


def names_only_a_topic(question: str) -> bool:
    """Tell whether a question, such as "what should I do?", names no trouble of its own."""
    text = normalise_question(question)
    return any(words.search(text) and _is_bare(words, text) for words in _INCIDENT_TOPICS.values())


def is_question(text: str) -> bool:
    return opens_a_question(text) or bool(_QUESTION_MARKS.search(normalise_question(text)))


def opens_a_question(text: str) -> bool:
    """Tell "is it fixed?" from "payments?", which only completes an earlier question."""
    return bool(_QUESTION_OPENING.match(normalise_question(text)))


def names_a_time(text: str) -> bool:
    """Tell whether the text has a time other than the present."""
    timeless = _NO_TIME.sub(" ", PRESENT.sub(" ", text))
    return without_times(timeless) != timeless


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


def _asks_prevention(text: str) -> bool:
    return bool(_PREVENTION.search(text)) and not _ORDERS_INVESTIGATION.match(text)


def _proposes_cause(text: str, names: ServiceNames | None = None, follows_up: bool = False) -> bool:
    if _PROPOSES_ANYTHING.search(text):
        return True
    has_service = bool(names and names.named_in(text, plurals=False))
    if follows_up and not has_service:  # "what about DNS?"
        return names_a_cause(text)
    # The present would be called healthy, though "the database" may not be measured at all.
    if names and not has_service and names_a_component(text) and _ASKS_STATE.search(text):
        return is_question(text)
    if not _PROPOSES.search(text) or _WH.match(text):
        return False
    # "I think payments is down" is a new complaint, and no theory about the old one.
    is_complaint_of_now = _ASKS_STATE.search(text) and not (PAST.search(text) or is_question(text))
    return (has_service or names_a_cause(text)) and not is_complaint_of_now


def _names_others(text: str, last: LastReport, names: ServiceNames) -> bool:
    """Tell whether the text names a service that the report did not find in trouble."""
    covered = last.troubled or set(last.report.scope.services)
    return bool(names.unknown_in(text) or set(names.named_in(text, plurals=False)) - covered)
