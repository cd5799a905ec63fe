"""Picks the role for each part of a question, by the cues in cues.toml or with a model."""

import re
from dataclasses import dataclass, replace

from pydantic import BaseModel

from opsagent.conversation.cues import RoleScore, named_pattern, normalise, score_roles
from opsagent.conversation.last_report import (
    asks_logged_before,
    is_question,
    names_only_a_topic,
    opens_a_question,
    refers_to_report,
)
from opsagent.conversation.raw_query_parse import raw_query_in
from opsagent.conversation.state import RoleModel, RouteStep, Turn, WindowChoice, describe_window
from opsagent.domain.answer import Role
from opsagent.domain.evidence import Gap
from opsagent.domain.model import Model
from opsagent.errors import OutOfTimeError
from opsagent.supervisor.topic import is_operational
from opsagent.timeparse.links import find_links
from opsagent.timeparse.parse import without_times

_NAME = r"(?<![\w-])([a-z][\w/-]{1,80})(?![\w-])"
# Where a service name may appear, most certain first. No server is asked which names exist.
_NAME_POSITIONS = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        r"(?<![\w-])([a-z][\w-]{0,80}[-_](?:service|svc|api))(?![\w-])",
        rf"{_NAME}(?:['’]s\b| service\b| ?(?=[\u4e00-\u9fff]))",
        r"((?:(?![么啥何下看查的是和把我个些说析问在天晚])[\u4e00-\u9fff]){2,4}服务)",
        rf"\b(?:is|was|are|were|did|does|why|of|for|in|on|with|from|investigate|check|show)"
        rf" (?=(?:the )?{_NAME})",
        rf"^{_NAME}",
    )
]
_IT = re.compile(r"\bit\b(?!['’])|它", re.IGNORECASE | re.ASCII)
_ITS = re.compile(r"\bits\b", re.IGNORECASE | re.ASCII)
_EVERY = re.compile(r"\b(?:services|which|everything|all|top)\b|哪个|哪些|所有|各", re.IGNORECASE)
_PRESENT = re.compile(r"\b(?:now|current\w*)\b|现在|当前|目前", re.IGNORECASE)
_MEASURING_ROLES = (Role.QUERY, Role.INVESTIGATOR)

_CLAUSE_BREAK = re.compile(
    r"""( "[^"]{1,200}" | “[^”]{1,200}” | `[^`]{1,200}` )
    | (?: [,;，；。？！\n] | [.?!](?=\s|$) | \s[+&]\s
        | \b(?:and|then|also|plus|but|as\ well\ as)\b
        | 并且|而且|然后|另外|顺便|以及|同时|还有|并(?![发行不没])|再(?=[看查给找帮告说])
      ) \s*""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)

# Not counting a time, a fragment holds a name or two, and a reply to a question a short list.
_MAX_FRAGMENT_WORDS, _MAX_REPLY_WORDS = 2, 6
_COURTESIES = frozenset({"greeting", "thanks"})
_CERTAIN_CUES = _COURTESIES | {"person", "abilities"}
_SHOW_EVIDENCE = re.compile(r"(?:show(?: me)? ?|看一?下?|显示)?e\d{1,3}[ ?.。]*")
_MAX_SHORT_MESSAGE_WORDS = 8

_NOT_FOR_REPORT = frozenset({"documents", "history", "person", "defaults", "elsewhere"})
_FOLLOW_UP_ROLES = (Role.KNOWLEDGE, Role.QUERY, Role.INVESTIGATOR)


@dataclass(frozen=True, slots=True)
class PreviousTurn:
    """What the router knows of the conversation so far."""

    role: Role | None = None  # the one that a follow-up goes to
    asked_back: bool = False
    unhappy: bool = False  # the last message was a complaint about an answer
    has_service: bool = False  # a default service, or one that was talked about
    has_report: bool = False


@dataclass(frozen=True, slots=True)
class RuleRoute:
    steps: list[RouteStep]
    certain: bool = False  # if true, the model is not asked
    unhappy: bool = False


class _RouterMemory(Model):
    unhappy: bool = False


@dataclass(slots=True)
class _Clause:
    start: int
    end: int
    joint: str  # the word or punctuation before it


def route(turn: Turn) -> tuple[list[RouteStep], BaseModel | None]:
    """Return at least one step, and the note for the router's memory."""
    rule_route = by_rules(turn.question, _previous_turn(turn))
    steps = rule_route.steps
    if turn.role_model and not rule_route.certain:
        steps = _by_model(turn, turn.role_model, steps)
    return steps, _RouterMemory(unhappy=rule_route.unhappy)


def _previous_turn(turn: Turn) -> PreviousTurn:
    """Read the router's memory, where an answer lists the roles, with "?" if one asked back."""
    routes = [exchange.answer.split() for exchange in turn.memory.exchanges]
    asking = [name[:-1] for names in routes[-1:] for name in names if name.endswith("?")]
    # A "thanks" in between does not end a line of questions.
    working = [name.rstrip("?") for names in routes for name in names]
    last = asking or [name for name in working if name in _FOLLOW_UP_ROLES]
    return PreviousTurn(
        role=Role(last[-1]) if last and last[-1] in tuple(Role) else None,
        asked_back=bool(asking),
        unhappy=(turn.memory.read_note(_RouterMemory) or _RouterMemory()).unhappy,
        has_service=bool(turn.focus.defaults.services or turn.focus.subject.services),
        has_report=turn.focus.trouble.start is not None,
    )


def by_rules(question: str, previous: PreviousTurn) -> RuleRoute:
    """Route a question by its words alone."""
    if raw_query_in(question):
        return RuleRoute([RouteStep(Role.QUERY, question)], certain=True)
    if is_unhappy(question):
        return _after_complaint(question, previous)
    if is_vague(question):
        role = Role.INVESTIGATOR if previous.has_service else Role.RECEPTION
        return RuleRoute([RouteStep(role, question)])
    score, steps = score_roles(question), _split_question(question)
    if previous.has_report:
        steps = _merge_by_role([_for_report(step, previous) for step in steps])
    if len(steps) > 1:
        return RuleRoute(steps)
    if previous.has_report and _is_for_report(question, previous):
        return RuleRoute([RouteStep(Role.INVESTIGATOR, question)], certain=True)
    if previous.role and _follows_up(question, score, previous):
        return RuleRoute(
            [RouteStep(previous.role, question, follows_up=True)], certain=previous.asked_back
        )
    if not steps:
        cued = score.cues - _COURTESIES
        if previous.has_report and opens_a_question(question) and not _has_time(question):
            cued -= {"thing"}  # "is the pool shared?" names a resource, but asks for no number
        role = score.role if cued else _role_without_cues(question, previous)
        steps = [RouteStep(role, question)]
    steps = [replace(steps[0], question=question)]
    return RuleRoute(steps, _is_certain(question, score) and steps[0].role is score.role)


def _is_for_report(question: str, previous: PreviousTurn) -> bool:
    """Tell whether the last report answers this, although its words are another role's cues."""
    if asks_logged_before(question):
        return True
    if _NOT_FOR_REPORT & score_roles(question).cues:
        return False
    # After a runbook was quoted, "what should I do?" asks for more of it.
    return refers_to_report(question) or (
        names_only_a_topic(question) and previous.role is not Role.KNOWLEDGE
    )


def _for_report(step: RouteStep, previous: PreviousTurn) -> RouteStep:
    is_moved = step.role is Role.KNOWLEDGE and _is_for_report(step.question, previous)
    return replace(step, role=Role.INVESTIGATOR) if is_moved else step


def _after_complaint(question: str, previous: PreviousTurn) -> RuleRoute:
    """Route a complaint about an answer. The second one in a row goes to a person."""
    rest = named_pattern("unhappy").sub(" ", normalise(question))
    roles = [step.role for step in _split_question(rest)]
    if not roles and "measure" in score_roles(rest).cues:
        roles = [Role.QUERY]
    steps = [RouteStep(role, question) for role in roles]
    if len(roles) > 1 and [step.role for step in _split_question(question)] == roles:
        steps = _split_question(question)
    if previous.unhappy and Role.HUMAN not in roles:
        steps.append(RouteStep(Role.HUMAN, question))
    certain = previous.unhappy or roles == [Role.HUMAN]
    return RuleRoute(steps or [RouteStep(Role.RECEPTION, question)], certain, unhappy=True)


def _follows_up(question: str, score: RoleScore, previous: PreviousTurn) -> bool:
    words = normalise(question)
    if named_pattern("more").search(words):
        return True
    elliptical = bool(named_pattern("elliptical").search(words))
    if score.asks:
        return elliptical and score.role is previous.role
    if previous.asked_back and not score.cues & _COURTESIES:
        # "checkout is slow" answers reception's question too, but is complete without it.
        whole = previous.role is Role.RECEPTION and score.role is not Role.RECEPTION
        whole = whole and score.cues != {"glance"}
        whole = whole or (opens_a_question(question) and not elliptical)
        return not whole and _word_count(question) <= _MAX_REPLY_WORDS
    if elliptical:
        names_a_number = "measure" in score.cues and previous.role is not Role.QUERY
        only_polite = bool(score.cues & _COURTESIES) and not re.search("[?呢]", words)
        return not (names_a_number or only_polite) and _word_count(question) <= _MAX_REPLY_WORDS
    # "Is there one for Kafka?" goes on with a search, where "is it fixed?" stands by itself.
    stands_alone = opens_a_question(question) and previous.role is not Role.KNOWLEDGE
    return not score.cues and is_fragment(question) and not stands_alone


def _role_without_cues(question: str, previous: PreviousTurn) -> Role:
    """Send talk of operations or of the report to the investigator, and all else to reception."""
    words = named_pattern("courtesy").sub(" ", normalise(question))
    is_sentence = not is_fragment(words) and is_operational(words, "xservice" in words)
    if is_sentence or find_links(question) or (previous.has_report and is_question(words)):
        return Role.INVESTIGATOR
    return Role.RECEPTION


def _is_certain(question: str, score: RoleScore) -> bool:
    if _SHOW_EVIDENCE.fullmatch(normalise(question)):
        return True
    limit = _MAX_SHORT_MESSAGE_WORDS if score.asks else _MAX_FRAGMENT_WORDS
    return bool(score.cues) and score.cues <= _CERTAIN_CUES and _word_count(question) <= limit


def is_vague(question: str) -> bool:
    return bool(named_pattern("vague").search(normalise(without_times(question))))


def is_unhappy(question: str) -> bool:
    return bool(named_pattern("unhappy").search(normalise(question)))


def is_fragment(question: str) -> bool:
    return _word_count(question) <= _MAX_FRAGMENT_WORDS


def _word_count(question: str) -> int:
    """Count words, leaving out times and filler. Two Chinese characters count as one word."""
    words = named_pattern("filler").sub(" ", normalise(without_times(question)))
    return len(re.findall(r"[a-z0-9][a-z0-9_/-]*|[^\W\x00-\x7f]{1,2}", words))


def _split_question(question: str) -> list[RouteStep]:
    """Split a question into one step per role. A clause that asks nothing joins a neighbour."""
    clauses = _clauses(question)
    runs: list[tuple[Role, _Clause]] = []
    for clause, following in zip(clauses, [*clauses[1:], None], strict=False):
        score = score_roles(question[clause.start : clause.end])
        if _stands_alone(score, clause, following) and (not runs or runs[-1][0] != score.role):
            runs.append(
                (score.role, _Clause(clause.start if runs else 0, clause.end, clause.joint))
            )
        elif runs:
            runs[-1][1].end = clause.end
    if len(runs) < 2:
        return [RouteStep(role, question) for role, _ in runs]
    steps: list[RouteStep] = []
    for role, run in runs:
        text = question[run.start : run.end].strip()
        steps.append(RouteStep(role, text, waits=_waits(role, text, run.joint, steps)))
    return _share_service_and_time(_merge_by_role(steps))


def clauses_of(question: str) -> list[str]:
    return [question[clause.start : clause.end] for clause in _clauses(question)]


def _clauses(question: str) -> list[_Clause]:
    clauses, start, joint = [], 0, ""
    for match in (match for match in _CLAUSE_BREAK.finditer(question) if not match[1]):
        if question[start : match.start()].strip():
            end = match.start() + (match[0][0] in "?？")
            clauses.append(_Clause(start, end, joint))
            joint = ""
        start, joint = match.end(), joint + match[0].strip().lower()
    return clauses + [_Clause(start, len(question), joint)] * bool(question[start:].strip())


def _stands_alone(score: RoleScore, clause: _Clause, following: _Clause | None) -> bool:
    """Tell whether a clause is a request. "checkout p99" is, unless in a list or a preamble."""
    if score.asks or "measure" not in score.cues:
        return score.asks
    if clause.start == 0:
        return bool(following and following.joint not in (",", "，", "."))
    return clause.joint not in ("and", ",", "，")


def _waits(role: Role, text: str, joint: str, earlier: list[RouteStep]) -> bool:
    before, words = {step.role for step in earlier}, normalise(text)
    if Role.RECEPTION in before:  # it may change a default
        return True
    if before and named_pattern("culprit").search(f"{joint} {words}"):
        return True
    if role is not Role.KNOWLEDGE or Role.INVESTIGATOR not in before:
        return False
    has_own_topic = re.search(r"\b(?:for|on|about) \w|的(?:手册|文档|预案)", words)
    return bool(named_pattern("pronoun").search(words) or not has_own_topic)


def _merge_by_role(steps: list[RouteStep]) -> list[RouteStep]:
    """Join the steps of each role, so that no role runs twice for one question."""
    joined: dict[Role, RouteStep] = {}
    for step in steps:
        if first := joined.get(step.role):
            text = f"{first.question} and {step.question}"
            step = replace(first, question=text)
        joined[step.role] = step
    return list(joined.values())


def _share_service_and_time(steps: list[RouteStep]) -> list[RouteStep]:
    """Copy the service and time into steps that lack them. A step that waits keeps its "it"."""
    # What follows "runbook for" is a kind of trouble more often than a service.
    services = [
        _service_name(step.question, surely=step.role not in _MEASURING_ROLES) for step in steps
    ]
    service = next(filter(None, services), None)
    when = next(
        filter(
            None, (time_words(step.question) for step in steps if step.role in _MEASURING_ROLES)
        ),
        None,
    )
    done = []
    for step, named in zip(steps, services, strict=True):
        text = step.question
        if (
            service
            and not (named or step.waits)
            and step.role in (*_MEASURING_ROLES, Role.KNOWLEDGE)
        ):
            text = _with_service(text, service, step.role)
        if when and step.role in _MEASURING_ROLES and not _has_time(text):
            text = _append_words(text, when)
        done.append(replace(step, question=text))
    return done


def _has_time(text: str) -> bool:
    return without_times(text) != text or bool(_PRESENT.search(text))


def _with_service(text: str, service: str, role: Role) -> str:
    replaced = _ITS.sub(lambda _: f"{service}'s", _IT.sub(lambda _: service, text, 1), 1)
    if replaced != text or role is Role.KNOWLEDGE or _EVERY.search(text):
        return replaced
    return _append_words(text, f"for {service}") if text.isascii() else f"{service} {text}"


def _append_words(text: str, words: str) -> str:
    bare = text.rstrip("?？.。!！ ")
    return f"{bare} {words}{text[len(bare) :]}"


def _service_name(text: str, *, surely: bool = False) -> str | None:
    words = without_times(text)
    candidates = (
        m[1]
        for pattern in _NAME_POSITIONS[: 3 if surely else None]
        for m in pattern.finditer(words)
    )
    return next((name for name in candidates if not _is_plain_word(name)), None)


def time_words(text: str) -> str | None:
    """Return the words that give the time, if they stand together."""
    rest = without_times(text)
    indexes = [n for n, (was, left) in enumerate(zip(text, rest, strict=True)) if was != left]
    if not indexes or rest[indexes[0] : indexes[-1]].strip():
        return None  # no time, or one that is split by other words
    return text[indexes[0] : indexes[-1] + 1]


def _is_plain_word(word: str) -> bool:
    """Tell whether this is an everyday or operations word, and so not a service name."""
    words = normalise(word)
    return not words or bool(named_pattern("plain").fullmatch(words) or score_roles(word).cues)


class RoutedPart(BaseModel):
    role: str
    question: str = ""
    follows_up: bool = False
    waits: bool = False
    window: WindowChoice | None = None
    use_last_report: bool | None = None


class _ModelRoute(BaseModel):
    parts: list[RoutedPart]


def _by_model(turn: Turn, role_model: RoleModel, rule_steps: list[RouteStep]) -> list[RouteStep]:
    """Route with the model. Keep the rules' steps if it fails or changes the user's words."""
    question, period = turn.question, turn.focus.trouble.period
    zone = turn.backend.clock(turn.focus.defaults)[1]
    text = f"The last report is about {describe_window(period, zone)}." if period else ""
    try:
        routed = role_model.consult(question, text, _ModelRoute)
    except OutOfTimeError:
        role_model.context.gaps.append(
            Gap(text="The model gave no route in time; the rules chose it.")
        )
        return rule_steps
    if not routed or not routed.parts:
        return rule_steps
    steps = _merge_by_role(
        [_step_of(part, bool(role_model.memory.exchanges)) for part in routed.parts]
    )
    if len(steps) == 1:
        return [replace(steps[0], question=question, waits=False)]
    return steps if _keeps_the_words(question, steps) else rule_steps


def _step_of(part: RoutedPart, has_history: bool) -> RouteStep:
    name = part.role.strip().lower()
    role = Role(name) if name in tuple(Role) else Role.RECEPTION
    follows_up = part.follows_up and has_history
    return RouteStep(
        role, part.question.strip(), follows_up, part.waits, part.window, part.use_last_report
    )


def _keeps_the_words(question: str, steps: list[RouteStep]) -> bool:
    """Check that the steps neither add nor lose a service name or a time."""
    original, routed = (
        _tokens(question),
        set[str]().union(*(_tokens(step.question) for step in steps)),
    )
    for step in steps:
        # Reception changes defaults on what it takes for the user's own words.
        altered = (
            step.role is Role.RECEPTION and step.question.casefold() not in question.casefold()
        )
        if altered or not step.question or not _time_tokens(step.question) <= original:
            return False
    needed = _time_tokens(question) | _tokens(_service_name(question) or "")
    return needed <= routed and all(
        word == "s" or _is_plain_word(word) for word in routed - original
    )


def _tokens(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9][a-z0-9_-]*|[^\W\x00-\x7f]", text.casefold()))


def _time_tokens(text: str) -> set[str]:
    return _tokens(
        "".join(a if a != b else " " for a, b in zip(text, without_times(text), strict=True))
    )
