"""Cuts a compound question into one leg for each role."""

import re
from dataclasses import dataclass

from opsagent.conversation.router.carrying import completed
from opsagent.conversation.router.cues import RoleScore, folded, named, weigh
from opsagent.conversation.turn import RouteStep
from opsagent.domain.answer import Role

_JOINT = re.compile(
    r"""( "[^"]{1,200}" | “[^”]{1,200}” | `[^`]{1,200}` )
    | (?: [,;，；。？！\n] | [.?!](?=\s|$) | \s[+&]\s
        | \b(?:and|then|also|plus|but|as\ well\ as)\b
        | 并且|而且|然后|另外|顺便|以及|同时|还有|并(?![发行不没])|再(?=[看查给找帮告说])
      ) \s*""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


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
