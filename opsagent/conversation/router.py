"""Picks the role for a question, or one for each part of a compound question."""

import re
import tomllib
import unicodedata
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from opsagent.conversation.report_qa import leans_on_a_report
from opsagent.conversation.state import RouteStep, Turn
from opsagent.domain.answer import Role
from opsagent.domain.evidence import Gap
from opsagent.domain.model import Model
from opsagent.errors import OutOfTimeError
from opsagent.supervisor.scope import is_operational
from opsagent.timeparse.parse import without_times
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.conversation.state import RoleModel

# "history-service" is a name, and says nothing about what is asked.
_SERVICE_NAME = re.compile(r"(?<![\w-])[a-z][\w-]{0,80}[-_](?:service|svc|api)(?![\w-])", re.ASCII)
_QUOTED = re.compile(r'"[^"]{1,200}"|“[^”]{1,200}”|`[^`]{1,200}`')
# Most shorter words are one letter away from another real word; only a swap is a slip in them.
_MIN_MISSPELT_LENGTH = 5
_OF_THE_TRADE = ("measure", "thing", "logs", "symptom", "documents")

_NAME = r"(?<![\w-])([a-z][\w/-]{1,80})(?![\w-])"
# Where a service's name stands, the surest first. No server is asked which names exist.
_PLACES = [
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
_MEASURING = (Role.QUERY, Role.INVESTIGATOR)

_JOINT = re.compile(
    r"""( "[^"]{1,200}" | “[^”]{1,200}” | `[^`]{1,200}` )
    | (?: [,;，；。？！\n] | [.?!](?=\s|$) | \s[+&]\s
        | \b(?:and|then|also|plus|but|as\ well\ as)\b
        | 并且|而且|然后|另外|顺便|以及|同时|还有|并(?![发行不没])|再(?=[看查给找帮告说])
      ) \s*""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)

# Besides its time, a fragment has room for a name or two; a reply to a question, for a short list.
_FRAGMENT_WORDS, _REPLY_WORDS = 2, 6
_COURTESIES = frozenset({"greeting", "thanks"})
_BEYOND_DOUBT = _COURTESIES | {"person", "abilities"}
_EVIDENCE = re.compile(r"(?:show(?: me)? ?|看一?下?|显示)?e\d{1,3}[ ?.。]*")
_SHORT_MESSAGE_WORDS = 8

_FOLLOWED = (Role.KNOWLEDGE, Role.QUERY, Role.INVESTIGATOR)


@dataclass(frozen=True, slots=True)
class Cue:
    role: Role
    name: str
    kind: str  # topic, request or frame
    weight: float
    pattern: re.Pattern[str]


@dataclass(frozen=True, slots=True)
class RoleScore:
    """The role that a text weighs most for. With no cue at all, that is reception."""

    role: Role
    heard: frozenset[str]  # the names of that role's cues
    asks: bool  # it holds a request, and not only a topic


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("cues.toml").read_text("utf-8"))


def _either(text: str) -> str:
    joined = "|".join(re.split(r" \| |\n", text.strip()))
    return re.sub(
        r"\{([a-z_]+)\}", lambda name: _either(_tables()["lists"][name[1]]), f"(?:{joined})"
    )


def _compiled(table: dict[str, Any]) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9_]){_either(table['en'])}(?![a-z0-9_])|{_either(table['zh'])}")


@cache
def named(name: str) -> re.Pattern[str]:
    return _compiled(_tables()["named"][name])


@cache
def _cues() -> list[Cue]:
    return [
        Cue(Role(table["role"]), table["name"], kind, table[kind], _compiled(table))
        for table in _tables()["cue"]
        for kind in ("topic", "request", "frame")
        if kind in table
    ]


def _is_slip(word: str, meant: str) -> bool:
    if abs(len(word) - len(meant)) > 1 or word[0] != meant[0]:
        return False
    at = next((n for n, (a, b) in enumerate(zip(word, meant, strict=False)) if a != b), None)
    if at is None:  # one goes on where the other ends: more likely an ending than a slip
        return len(meant) > len(word) > _MIN_MISSPELT_LENGTH
    got, wanted = word[at:], meant[at:]
    if got[1::-1] + got[2:] == wanted:
        return True
    one_letter = got[1:] in (wanted, wanted[1:]) or got == wanted[1:]
    return one_letter and len(meant) >= _MIN_MISSPELT_LENGTH


def _respelt(match: re.Match[str]) -> str:
    word, tables = match[0], _tables()
    spelt: list[str] = tables["spelt"].split()
    if word in tables["short"] or word in spelt or word in tables["real"].split():
        return str(tables["short"].get(word, word))
    return next((meant for meant in spelt if _is_slip(word, meant)), word)


def folded(text: str) -> str:
    """The one spelling that the patterns are written for."""
    text = unicodedata.normalize("NFKC", one_line(text)).lower()
    text = _SERVICE_NAME.sub("xservice", re.sub("['’]", "", text))
    if re.search(r"\w", unquoted := _QUOTED.sub("", text)) and unquoted != text:
        text = _QUOTED.sub("x", text)  # a quoted log line is not the asker's own words
    text = " ".join(re.sub(r"[a-z][a-z0-9]*", _respelt, text).split())
    return re.sub(r" (?=[^\x00-\x7f])|(?<=[^\x00-\x7f]) ", "", text).strip(" ,")


def heard_by(role: Role, text: str) -> set[str]:
    """The names of the role's cues that the text holds, whichever role it weighs most for."""
    words = folded(text)
    return {cue.name for cue in _cues() if cue.role is role and cue.pattern.search(words)}


def weigh(text: str) -> RoleScore:
    words = folded(text)
    heard = [cue for cue in _cues() if cue.pattern.search(words)]
    if any(cue.name in _OF_THE_TRADE for cue in heard):  # there may well be a hotel service
        heard = [cue for cue in heard if cue.name != "elsewhere"]
    best, most = RoleScore(Role.RECEPTION, frozenset(), False), 0.0
    for role in Role:
        own = [cue for cue in heard if cue.role is role]
        topic = max((cue.weight for cue in own if cue.kind == "topic"), default=0)
        asked = sum(c.weight for c in own if c.kind == "request" or (c.kind == "frame" and topic))
        if topic + asked > most:
            best, most = RoleScore(role, frozenset(c.name for c in own), bool(asked)), topic + asked
    return best


def is_plain_word(word: str) -> bool:
    """One of the trade or of the language, and so not taken for a service's name."""
    words = folded(word)
    return not words or bool(named("plain").fullmatch(words) or weigh(word).heard)


def service_words(text: str, *, surely: bool = False) -> str | None:
    words = without_times(text)
    found = (m[1] for place in _PLACES[: 3 if surely else None] for m in place.finditer(words))
    return next((name for name in found if not is_plain_word(name)), None)


def time_words(text: str) -> str | None:
    rest = without_times(text)
    places = [n for n, (was, left) in enumerate(zip(text, rest, strict=True)) if was != left]
    if not places or rest[places[0] : places[-1]].strip():
        return None  # none, or one in pieces
    return text[places[0] : places[-1] + 1]


def completed(legs: list[RouteStep]) -> list[RouteStep]:
    """A leg that waits for an investigation keeps its "it", which then means what was found."""
    # What follows "runbook for" is a kind of trouble more often than a service.
    services = [service_words(leg.question, surely=leg.role not in _MEASURING) for leg in legs]
    service = next(filter(None, services), None)
    when = next(filter(None, (time_words(x.question) for x in legs if x.role in _MEASURING)), None)
    done = []
    for leg, own in zip(legs, services, strict=True):
        text = leg.question
        if service and not (own or leg.waits) and leg.role in (*_MEASURING, Role.KNOWLEDGE):
            text = _about(text, service, leg.role)
        if when and leg.role in _MEASURING and not _has_time(text):
            text = _with(text, when)
        done.append(replace(leg, question=text))
    return done


def _has_time(text: str) -> bool:
    return without_times(text) != text or bool(_PRESENT.search(text))


def _about(text: str, service: str, role: Role) -> str:
    named = _ITS.sub(lambda _: f"{service}'s", _IT.sub(lambda _: service, text, 1), 1)
    if named != text or role is Role.KNOWLEDGE or _EVERY.search(text):
        return named
    return _with(text, f"for {service}") if text.isascii() else f"{service} {text}"


def _with(text: str, words: str) -> str:
    bare = text.rstrip("?？.。!！ ")
    return f"{bare} {words}{text[len(bare) :]}"


@dataclass(slots=True)
class _Clause:
    start: int
    end: int
    joint: str  # what parts it from the clause before


def _clauses(question: str) -> list[_Clause]:
    clauses, start, joint = [], 0, ""
    for match in (match for match in _JOINT.finditer(question) if not match[1]):
        if question[start : match.start()].strip():
            end = match.start() + (match[0][0] in "?？")
            clauses.append(_Clause(start, end, joint))
            joint = ""
        start, joint = match.end(), joint + match[0].strip().lower()
    return clauses + [_Clause(start, len(question), joint)] * bool(question[start:].strip())


def clauses_of(question: str) -> list[str]:
    return [question[clause.start : clause.end] for clause in _clauses(question)]


def _stands_alone(reading: RoleScore, clause: _Clause, following: _Clause | None) -> bool:
    """A bare "checkout p99" does, unless it may be an item of a list or a preamble."""
    if reading.asks or "measure" not in reading.heard:
        return reading.asks
    if clause.start == 0:
        return bool(following and following.joint not in (",", "，", "."))
    return clause.joint not in ("and", ",", "，")


def split(question: str) -> list[RouteStep]:
    """Nothing where no clause asks for anything. Those that do not join a neighbour."""
    clauses = _clauses(question)
    runs: list[tuple[Role, _Clause]] = []
    for clause, following in zip(clauses, [*clauses[1:], None], strict=False):
        reading = weigh(question[clause.start : clause.end])
        if _stands_alone(reading, clause, following) and (not runs or runs[-1][0] != reading.role):
            runs.append(
                (reading.role, _Clause(clause.start if runs else 0, clause.end, clause.joint))
            )
        elif runs:
            runs[-1][1].end = clause.end
    if len(runs) < 2:
        return [RouteStep(role, question) for role, _ in runs]
    legs: list[RouteStep] = []
    for role, run in runs:
        text = question[run.start : run.end].strip()
        legs.append(RouteStep(role, text, waits=_waits(role, text, run.joint, legs)))
    return completed(one_for_each_role(legs))


def _waits(role: Role, text: str, joint: str, earlier: list[RouteStep]) -> bool:
    before, words = {leg.role for leg in earlier}, folded(text)
    if Role.RECEPTION in before:  # it may change a default
        return True
    if before and named("culprit").search(f"{joint} {words}"):
        return True
    if role is not Role.KNOWLEDGE or Role.INVESTIGATOR not in before:
        return False
    has_own_topic = re.search(r"\b(?:for|on|about) \w|的(?:手册|文档|预案)", words)
    return bool(named("pronoun").search(words) or not has_own_topic)


def one_for_each_role(legs: list[RouteStep]) -> list[RouteStep]:
    """No role runs twice for one question."""
    joined: dict[Role, RouteStep] = {}
    for leg in legs:
        if first := joined.get(leg.role):
            text = f"{first.question} and {leg.question}"
            leg = RouteStep(leg.role, text, first.follows_up, first.waits)
        joined[leg.role] = leg
    return list(joined.values())


@dataclass(frozen=True, slots=True)
class PreviousTurn:
    """What the router knows of the conversation so far."""

    role: Role | None = None  # the one that a follow-up goes to
    asked_back: bool = False
    unhappy: bool = False  # the last message was a complaint about an answer
    has_service: bool = False  # a default one, or one that was talked about


@dataclass(frozen=True, slots=True)
class RuleRoute:
    legs: list[RouteStep]
    certain: bool = False  # no model could do better
    unhappy: bool = False


def is_vague(question: str) -> bool:
    return bool(named("vague").search(folded(without_times(question))))


def is_unhappy(question: str) -> bool:
    return bool(named("unhappy").search(folded(question)))


def is_fragment(question: str) -> bool:
    return _length(question) <= _FRAGMENT_WORDS


def by_rules(question: str, before: PreviousTurn) -> RuleRoute:
    if is_unhappy(question):
        return _after_complaint(question, before)
    if is_vague(question):
        role = Role.INVESTIGATOR if before.has_service else Role.RECEPTION
        return RuleRoute([RouteStep(role, question)])
    if before.role is Role.INVESTIGATOR and leans_on_a_report(question):
        return RuleRoute([RouteStep(Role.INVESTIGATOR, question)], certain=True)
    reading, legs = weigh(question), split(question)
    if len(legs) > 1:
        return RuleRoute(legs)
    if before.role and _follows_up(question, reading, before):
        return RuleRoute(
            [RouteStep(before.role, question, follows_up=True)], certain=before.asked_back
        )
    if not legs:
        cued = reading.heard - _COURTESIES
        legs = [RouteStep(reading.role if cued else _uncued(question), question)]
    return RuleRoute(legs, _is_certain(question, reading) and legs[0].role is reading.role)


def _after_complaint(question: str, before: PreviousTurn) -> RuleRoute:
    rest = named("unhappy").sub(" ", folded(question))
    roles = [leg.role for leg in split(rest)]
    if not roles and "measure" in weigh(rest).heard:
        roles = [Role.QUERY]
    legs = [RouteStep(role, question) for role in roles]
    if len(roles) > 1 and [leg.role for leg in split(question)] == roles:
        legs = split(question)
    if before.unhappy and Role.HUMAN not in roles:
        legs.append(RouteStep(Role.HUMAN, question))
    certain = before.unhappy or roles == [Role.HUMAN]
    return RuleRoute(legs or [RouteStep(Role.RECEPTION, question)], certain, unhappy=True)


def _length(question: str) -> int:
    """In words, without times and fillers. Two Chinese characters make about one."""
    words = named("filler").sub(" ", folded(without_times(question)))
    return len(re.findall(r"[a-z0-9][a-z0-9_/-]*|[^\W\x00-\x7f]{1,2}", words))


def _follows_up(question: str, reading: RoleScore, before: PreviousTurn) -> bool:
    words = folded(question)
    if named("more").search(words):
        return True
    elliptical = bool(named("elliptical").search(words))
    if reading.asks:
        return elliptical and reading.role is before.role
    if before.asked_back and not reading.heard & _COURTESIES:
        # "checkout is slow" answers reception's question too, but is complete without it.
        whole = before.role is Role.RECEPTION and reading.role is not Role.RECEPTION
        whole = whole and reading.heard != {"glance"}
        return not whole and _length(question) <= _REPLY_WORDS
    if elliptical:
        names_a_number = "measure" in reading.heard and before.role is not Role.QUERY
        only_polite = bool(reading.heard & _COURTESIES) and not re.search("[?呢]", words)
        return not (names_a_number or only_polite) and _length(question) <= _REPLY_WORDS
    return not reading.heard and is_fragment(question)


def _uncued(question: str) -> Role:
    """A sentence about operations is worth a look. A bare name is not yet a question."""
    words = named("courtesy").sub(" ", folded(question))
    if not is_fragment(words) and is_operational(words, "xservice" in words):
        return Role.INVESTIGATOR
    return Role.RECEPTION


def _is_certain(question: str, reading: RoleScore) -> bool:
    if _EVIDENCE.fullmatch(folded(question)):
        return True
    most = _SHORT_MESSAGE_WORDS if reading.asks else _FRAGMENT_WORDS
    return bool(reading.heard) and reading.heard <= _BEYOND_DOUBT and _length(question) <= most


class Mood(Model):
    unhappy: bool = False


def route(turn: Turn) -> tuple[list[RouteStep], BaseModel | None]:
    """The legs, at least one, and the note for the router's own memory."""
    ruling = by_rules(turn.question, _before(turn))
    legs = ruling.legs
    if turn.voice and not ruling.certain:
        legs = by_model(turn.question, turn.voice, legs)
    return legs, Mood(unhappy=ruling.unhappy)


def _before(turn: Turn) -> PreviousTurn:
    """Each answer in its memory is the roles that ran, with "?" after one that asked back."""
    routes = [exchange.answer.split() for exchange in turn.memory.exchanges]
    asking = [name[:-1] for names in routes[-1:] for name in names if name.endswith("?")]
    # A "thanks" in between does not end a line of questions.
    working = [name.rstrip("?") for names in routes for name in names]
    last = asking or [name for name in working if name in _FOLLOWED]
    return PreviousTurn(
        role=Role(last[-1]) if last and last[-1] in tuple(Role) else None,
        asked_back=bool(asking),
        unhappy=(turn.memory.noted(Mood) or Mood()).unhappy,
        has_service=bool(turn.focus.defaults.services or turn.focus.subject.services),
    )


class RoutedPart(BaseModel):
    role: str
    question: str = ""
    follows_up: bool = False
    waits: bool = False


class Routed(BaseModel):
    parts: list[RoutedPart]


def by_model(question: str, voice: "RoleModel", ruled: list[RouteStep]) -> list[RouteStep]:
    """`ruled` stands where the call fails, or where the parts are not the user's words."""
    try:
        routed = voice.consult(question, "", Routed)
    except OutOfTimeError:
        voice.context.gaps.append(Gap(text="The model gave no route in time; the rules chose it."))
        return ruled
    if not routed or not routed.parts:
        return ruled
    legs = one_for_each_role([_leg(part, bool(voice.memory.exchanges)) for part in routed.parts])
    if len(legs) == 1:
        return [RouteStep(legs[0].role, question, legs[0].follows_up)]
    return legs if _keeps_the_words(question, legs) else ruled


def _leg(part: RoutedPart, has_history: bool) -> RouteStep:
    name = part.role.strip().lower()
    role = Role(name) if name in tuple(Role) else Role.RECEPTION
    return RouteStep(role, part.question.strip(), part.follows_up and has_history, part.waits)


def _pieces(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9][a-z0-9_-]*|[^\W\x00-\x7f]", text.casefold()))


def _times(text: str) -> set[str]:
    return _pieces(
        "".join(a if a != b else " " for a, b in zip(text, without_times(text), strict=True))
    )


def _keeps_the_words(question: str, legs: list[RouteStep]) -> bool:
    """No name or time is new, and none is lost."""
    own, said = _pieces(question), set[str]().union(*(_pieces(leg.question) for leg in legs))
    for leg in legs:
        # Reception changes defaults on what it takes for the user's own words.
        altered = leg.role is Role.RECEPTION and leg.question.casefold() not in question.casefold()
        if altered or not leg.question or not _times(leg.question) <= own:
            return False
    needed = _times(question) | _pieces(service_words(question) or "")
    return needed <= said and all(word == "s" or is_plain_word(word) for word in said - own)
