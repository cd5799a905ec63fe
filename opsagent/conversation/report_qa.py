"""Answers questions about the last report."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from pydantic import BaseModel, Field

from opsagent.agents.tool_loop import Briefing, Sentence
from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.state import (
    CurrentSubject,
    ModelHandoff,
    RoleModel,
    RoleReply,
    RoleTool,
    Turn,
)
from opsagent.diagnosis.factcheck import blamed_services
from opsagent.domain.answer import Citation, Outcome, Part, Role
from opsagent.domain.diagnosis import Confidence, Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.model import Model
from opsagent.domain.report import Report
from opsagent.domain.signals import LOG_SIGNALS, Signal
from opsagent.errors import ToolRefusedError
from opsagent.llm.chat import estimated_tokens
from opsagent.render import shared
from opsagent.supervisor.scope import is_operational
from opsagent.timeparse.parse import without_times
from opsagent.util.text import one_line
from opsagent.util.units import counted, listed, quantity

_SIGNALS = {
    r"\b(?:latenc|slow|p\d\d)|延迟|耗时|慢": {Signal.LATENCY},
    r"\b(?:error|fail|5xx)|错|失败": {Signal.ERRORS, Signal.LOG_ERRORS},
    r"\b(?:traffic|load|requests|qps|surge)|流量|负载|请求量": {Signal.TRAFFIC},
    r"\b(?:cpu|throttl)": {Signal.CPU},
    r"\b(?:memory|heap|oom|gc\b)|内存": {Signal.MEMORY},
    r"\b(?:pool|connection|database|db\b)|连接|数据库": {Signal.CONNECTION_POOL},
    r"\b(?:logs?\b|exception)|日志": set(LOG_SIGNALS),
}
_TELLING_WORD = re.compile(
    r"\b(?!wh|were|with|from|have|could|might|about|service|stayed|near|until|much"
    r"|th(?:at|is|e))[a-z]{4,}"
)

_MAX_IDS = 20

_MAX_FACTS, _CHART_WIDTH = 6, 40
_CONFIDENCE = {
    Confidence.HIGH: "its own signals are strong, its start is dated, and no rival comes close",
    Confidence.MEDIUM: "it leads, but its signals, its dating or its lead fall short of clear",
    Confidence.LOW: "its signals are weak, or another suspect fits about as well",
}

_MAX_SENTENCES, _MAX_FOUND = 4, 8


class LastReport(Model):
    report: Report
    rolling: bool = False  # it was about the present, which has moved on by the next question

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
        """Of the report alone, so that no server is asked."""
        report = self.report
        plain = {one.who: one.service for one in report.evidence}
        plain |= {one.who: one.service for one in report.suspects}
        return ServiceNames({*plain, *report.scope.services}, turn.bench.settings.aliases, plain)


class InvestigatorMemory(Model):
    case: LastReport | None = None
    unclear: str | None = None  # the question that it has just asked back about


def citing(facts: Iterable[Evidence]) -> tuple[Citation, ...]:
    return tuple(
        Citation(kind="evidence", text=f"{f.id} {f.who}: {f.statement}", id=f.id, query=f.query)
        for f in facts
    )


def backed(statement: Statement) -> str:
    return statement.text + (f" [{shared.backing(statement)}]" if statement.evidence else "")


def signals_in(words: str) -> set[Signal]:
    found = (some for pattern, some in _SIGNALS.items() if re.search(pattern, words, re.I | re.A))
    return set().union(*found)


def _telling(text: str) -> set[str]:
    return set(_TELLING_WORD.findall(text.lower()))


def facts_about(words: str, report: Report, names: ServiceNames) -> list[Evidence]:
    """The first suspect's and the abnormal come first. None where the words match nothing."""
    services, signals = names.named_in(words, plurals=False), signals_in(words)
    facts = [fact for fact in report.evidence if not services or fact.who in services]
    if signals:
        facts = [fact for fact in facts if fact.signal in signals]
    else:
        said = [f for f in facts if _telling(words) & _telling(f"{f.signal} {f.statement}")]
        facts = said or (facts if services else [])
    first = [suspect.who for suspect in report.suspects[:1]] or report.scope.services
    return sorted(facts, key=lambda fact: (fact.who not in first, not fact.abnormal))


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

    return bool(signals_in(turn.question)) and not case.names(turn).named_in(turn.question)


def recalled(topic: Topic, part: Part, report: Report, names: ServiceNames) -> Part:
    recall = _ReportAnswers(report, part.question, names)
    lines = list(recall.lines(topic))
    return part.model_copy(
        update={
            "text": "\n".join([*lines, provenance(report)]),
            "outcome": Outcome.ANSWERED if recall.covered else Outcome.NOT_COVERED,
            "citations": citing(fact for fact in report.evidence if fact.id in recall.cited),
        }
    )


def provenance(report: Report) -> str:
    """A named conversation may be taken up days later."""
    return f"From {report.id or 'the report'} on {report.scope.describe()}."


@dataclass
class _ReportAnswers:
    report: Report
    question: str
    names: ServiceNames
    cited: set[str] = field(default_factory=set)
    covered: bool = True

    def lines(self, topic: Topic) -> Iterable[str]:
        report = self.report
        return {
            Topic.EVIDENCE: self._evidence,
            Topic.REASONS: self._reasons,
            Topic.RULED_OUT: self._ruled_out,
            Topic.CERTAINTY: self._certainty,
            Topic.CHANGES: self._changes,
            Topic.TIMELINE: self._timeline,
            Topic.ACTIONS: self._actions,
            Topic.IMPACT: lambda: self._list("The impact:", report.impact, "It shows no impact."),
            Topic.GAPS: lambda: self._gaps("It notes nothing that it could not see."),
            Topic.SUMMARY: lambda: [report.summary],
            Topic.OTHER: self._other,
        }[topic]()

    def _list(self, title: str, statements: Sequence[Statement], otherwise: str = "") -> list[str]:
        self.cited.update(id_ for one in statements for id_ in one.evidence)
        if not statements:
            return [otherwise] if otherwise else []
        return [title, *(f"- {backed(one)}" for one in statements)]

    def _facts(self, title: str, facts: Sequence[Evidence], otherwise: str = "") -> list[str]:
        said = [Statement.citing(f"{fact.who}: {fact.statement}", [fact]) for fact in facts]
        return self._list(title, said, otherwise)

    def _gaps(self, otherwise: str = "") -> list[str]:
        return self._list(
            "Not seen:", [Statement(text=g.text) for g in self.report.gaps], otherwise
        )

    def _rivals(self) -> list[str]:
        rivals = shared.rivals(self.report)
        said = [Statement(text=shared.describe(one), evidence=one.evidence) for one in rivals]
        return self._list("Still possible:", said)

    def _reasons(self) -> Iterator[str]:
        report = self.report
        chain = shared.chain(report)
        trigger = [fact for fact in chain[_MAX_FACTS:] if fact.change]
        yield report.summary
        yield from self._facts("Measured:", [*chain[:_MAX_FACTS], *trigger])
        yield from self._list("Inferred:", shared.reasoning(report))
        yield from self._rivals() if chain else self._gaps()

    def _ruled_out(self) -> Iterator[str]:
        yield from self._list("Ruled out:", self.report.ruled_out, "Nothing was ruled out.")
        yield from self._rivals()

    def _certainty(self) -> Iterator[str]:
        report = self.report
        if report.suspects:
            first = report.suspects[0]
            self.cited.update(first.evidence)
            yield (
                f"Confidence in {first.who} ({first.kind}) is {first.confidence}: "
                f"{_CONFIDENCE[first.confidence]}. [{shared.citation(first.evidence)}]"
            )
            if not first.measured:
                yield f"{first.who} has no telemetry, so this rests on what its callers saw."
        else:
            yield f"The verdict is {report.verdict}, with no suspect. {report.summary}"
        yield from self._rivals()
        yield from self._list("A second opinion:", shared.second_opinion(report))
        yield from self._gaps()

    def _actions(self) -> list[str]:
        actions = [
            one.model_copy(update={"text": f"{one.urgency.capitalize()}: {one.text}"})
            for one in self.report.actions
        ]
        return self._list("What to do:", actions, f"It advises nothing. {self.report.summary}")

    def _timeline(self) -> list[str]:
        clock = self.report.scope.clock
        moments = [
            one.model_copy(update={"text": f"{clock(one.time)} {one.text}"})
            for one in self.report.timeline
        ]
        return self._list("The timeline:", moments, f"It has no timeline. {self.report.summary}")

    def _changes(self) -> list[str]:
        report, services = self.report, self.names.named_in(self.question, plurals=False)
        facts = [fact for fact in report.evidence if fact.signal is Signal.CHANGE]
        if not (facts := [fact for fact in facts if not services or fact.who in services]):
            self.covered = False
            whose = f" of {listed(services)}" if services else ""
            return [f"The report has no record of changes{whose}, so there may have been some."]
        made = sorted((fact for fact in facts if fact.change), key=lambda fact: fact.onset or 0)
        triggers = {suspect.trigger for suspect in report.suspects}
        said = [
            Statement.citing(f"{f.who}: {f.statement}" + " (the trigger)" * (f.id in triggers), [f])
            for f in made
        ]
        ids = {fact.id for fact in made}
        cleared = [one for one in report.ruled_out if ids.intersection(one.evidence)]
        lines = self._list("Changes:", said) or self._facts("No change was seen:", facts)
        return lines + self._list("Ruled out:", cleared)

    def _other(self) -> list[str]:
        facts = facts_about(self.question, self.report, self.names)[:_MAX_FACTS]
        self.covered = bool(facts)
        lines = self._facts("On that, the report has:", facts, "The report does not cover that.")
        return [*lines, f"Its conclusion: {self.report.summary}"]

    def _evidence(self) -> Iterator[str]:
        known, wanted = {fact.id: fact for fact in self.report.evidence}, ids_in(self.question)
        for fact in (known[id_] for id_ in wanted if id_ in known):
            self.cited.add(fact.id)
            yield from [*self._in_full(fact), ""]
        if missing := [id_ for id_ in wanted if id_ not in known]:
            self.covered = bool(self.cited)
            has = shared.citation(list(known)) or "no evidence"
            yield f"There is no {listed(missing)}: the report has {has}."

    def _in_full(self, fact: Evidence) -> Iterator[str]:
        clock = self.report.scope.clock
        yield f"{fact.id} {fact.who}: {fact.statement}"
        figures = [
            f"{quantity(value, fact.unit)} {when}"
            for when, value in (("before", fact.before), ("during", fact.during))
            if value is not None and not fact.change
        ]
        figures += ["estimated from a sample"] * fact.estimated
        chart = shared.sparkline(fact.curve, _CHART_WIDTH)
        rows = {
            "Figures": ", ".join([*figures, shared.state(fact)]),
            "Labels": ", ".join(f"{key} {value}" for key, value in fact.labels.items()),
            "Chart": chart
            and fact.curve
            and f"{clock(fact.curve.start)} {chart} {clock(fact.curve.end)}",
            "Example": fact.pattern and one_line(fact.pattern.example),
            "Traces": " ".join(fact.trace_ids),
            "Query": re.sub(r"\s*\n\s*", " ", fact.query),
            "Note": fact.model_written and "A model wrote this query.",
        }
        yield from (f"    {name:<8}{value}" for name, value in rows.items() if value)


class _ReportReply(ModelHandoff):
    answer: list[Sentence] = Field(json_schema_extra={"maxItems": _MAX_SENTENCES})


class _EvidenceSearch(BaseModel):
    words: str = Field(description="A service, a signal, or both")


class _EvidenceIds(BaseModel):
    ids: str = Field(description="Such as: E3, E7")


def explained(turn: Turn, voice: RoleModel, case: LastReport, by_rules: RoleReply) -> RoleReply:
    report = case.report
    examples = [fact.pattern.example for fact in report.evidence if fact.pattern]
    briefing = Briefing(
        Role.INVESTIGATOR.value, report.scope, case.names(turn), turn.context, private=examples
    )
    reader = _ReportTools(report, briefing)
    opening = reader.opening(turn.question, voice.room)
    if not (said := voice.consult(turn.question, opening, _ReportReply, reader.tools())):
        return by_rules
    sentences = said.answer[:_MAX_SENTENCES]
    kept = [one for one in map(briefing.checked, sentences) if one and reader.agrees(one)]
    if dropped := len(sentences) - len(kept):
        turn.context.note_gap(
            f"Left out {counted(dropped, 'sentence')} of the model's as unsupported."
        )
    if not kept:
        part = by_rules.part
        if said.handoff and part.outcome is Outcome.NOT_COVERED:
            part = part.model_copy(update={"outcome": Outcome.HANDED_OFF, "text": ""})
        return RoleReply(part, said.handoff)
    cited = {id_ for one in kept for id_ in one.evidence}
    text = " ".join(f"{one.text} [{shared.citation(one.evidence)}]" for one in kept)
    worded = {
        "text": f"{text}\n{provenance(report)}",
        "outcome": Outcome.ANSWERED,
        "by_model": True,
        "citations": citing(fact for fact in report.evidence if fact.id in cited),
    }
    return RoleReply(by_rules.part.model_copy(update=worded), said.handoff)


@dataclass(frozen=True)
class _ReportTools:
    """Shows the evidence under the report's own ids, which the person has seen."""

    report: Report
    briefing: Briefing

    def tools(self) -> list[RoleTool]:
        return [
            RoleTool(
                "search_report", "Finds evidence in the report.", _EvidenceSearch, self._search
            ),
            RoleTool(
                "read_evidence",
                "Gives evidence, and what follows from it.",
                _EvidenceIds,
                self._read,
            ),
        ]

    def opening(self, question: str, tokens: int) -> str:
        report = self.report
        lines = [f"Window: {report.scope.describe()}", f"Verdict: {report.verdict}"]
        lines += [f"Suspect: {shared.describe(one)}" for one in report.suspects[:3]]
        lines.append("Evidence:")
        found = facts_about(question, report, self.briefing.names)[:_MAX_FOUND]
        for fact in {fact.id: fact for fact in (*found, *shared.chain(report))}.values():
            if estimated_tokens([*lines, _line(fact)]) > tokens:
                break
            lines += self._shown([fact])
        return "\n".join(lines)

    def agrees(self, sentence: Statement) -> bool:
        """The diagnosis is code's, so a sentence may not blame another service."""
        report = self.report
        leads = report.suspects[:1] if report.verdict is Verdict.INCIDENT else report.suspects
        triggers = {one.trigger for one in leads}
        at_fault = {one.who for one in (*leads, *report.elsewhere)}
        at_fault |= {fact.who for fact in report.evidence if fact.id in triggers}
        if others := blamed_services(sentence.text, self.briefing.names) - at_fault:
            self.briefing.drop(sentence.text, f"the report does not blame {min(others)}")
        return not others

    def _shown(self, facts: Iterable[Evidence]) -> list[str]:
        some = {fact.id: fact for fact in facts}
        self.briefing.shown |= some
        return [_line(fact) for fact in some.values()]

    def _search(self, asked: _EvidenceSearch) -> list[str]:
        return self._shown(facts_about(asked.words, self.report, self.briefing.names)[:_MAX_FOUND])

    def _read(self, asked: _EvidenceIds) -> list[str]:
        report, ids = self.report, set(ids_in(asked.ids))
        if not (lines := self._shown(fact for fact in report.evidence if fact.id in ids)):
            raise ToolRefusedError("The report has no such evidence.", "Try search_report.")
        for title, some in (("Inferred", report.inferences), ("Ruled out", report.ruled_out)):
            lines += [f"{title}: {one.text}" for one in some if ids.intersection(one.evidence)]
        return lines


def _line(fact: Evidence) -> str:
    return f"{fact.id} {fact.who} {'ABNORMAL' if fact.abnormal else 'normal'}: {fact.statement}"
