"""The knowledge role: answers from runbooks and past incidents."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from pydantic import BaseModel, Field

from opsagent.agents.tool_loop import fitted
from opsagent.analysis.service_names import fold
from opsagent.conversation.knowledge_search import (
    MAX,
    KnowledgeMemory,
    SearchRequest,
    SearchResults,
    incidents_about,
    look_up,
    read_search_request,
    subject_of,
)
from opsagent.conversation.router import folded, named
from opsagent.conversation.state import (
    CurrentSubject,
    Handoff,
    ModelHandoff,
    RoleModel,
    RoleReply,
    RoleTool,
    Turn,
)
from opsagent.domain.answer import Citation, Outcome, Part, Role
from opsagent.domain.report import PastIncident, RunbookSection
from opsagent.util.text import one_line
from opsagent.util.units import counted, listed

NO_RUNBOOKS = (
    "No runbooks are connected, so the material does not cover that. To add some, give a folder "
    "of Markdown or text with --runbooks DIR, or set OPSAGENT_RUNBOOKS."
)
_LISTING = "`opsagent history list` shows what is stored."

_MAX_NAMED = 60

_CODE = re.compile(r"```[^\n`]*\n(.*?)```|`+([^`]+)`+", re.S)
_LIST_NUMBER = re.compile(r"(?:^\s*|(?<=[.:;] )|(?<=[。：；]))\d{1,2}(?:[.)] |、)", re.M)
_FIGURE = re.compile(r"(\d+(?:[.,]\d+)*)[ -]?(%|[a-z]+|分钟|小时|秒|天)?")
_UNITS = {
    "%": "% percent",
    "ms": "ms millisecond milliseconds",
    "s": "s sec secs second seconds 秒",
    "min": "m min mins minute minutes 分钟",
    "h": "h hr hour hours 小时",
    "d": "d day days 天",
    "mb": "mb mi mib",
    "gb": "g gb gi gib",
}
_UNIT = {word: unit for unit, words in _UNITS.items() for word in words.split()}
# Outside backticks: a well-known tool or statement, or any word before a flag, to the clause's end.
_BARE_COMMAND = re.compile(
    r"(?:(?<![\w-])(?:kubectl|helm|docker|systemctl|sudo|rm|pkill|curl|wget|ssh|psql|redis-cli|aws"
    r"|gcloud|terraform|git|chmod|DROP|DELETE|TRUNCATE|ALTER|UPDATE|SELECT|FLUSH\w+)\b"
    r"|[\w.-]+(?= --?[a-z0-9]))(?:(?![.,;:)](?:\s|$))[ -~])*",
    re.A,
)
_ADDRESS = re.compile(r"(?:\w+://|(?<![\w/])[.~]?/(?=[a-z]))[!-~]*[\w/]", re.A)

_MAX_CHARACTERS = 1500


def text(wish: SearchRequest, found: SearchResults, turn: Turn) -> str:
    blocks, about = [], one_line(found.words.replace(",", ""), 80)
    if found.sections:
        best, *others = found.sections
        blocks += [f"From {best.place}:", best.text]
        blocks += ["\n".join(f"See also {one.place}." for one in others)]
    elif wish.runbooks:
        uncovered = f'The runbooks do not cover that: no section is about "{about}".'
        blocks.append(uncovered if turn.bench.has_runbooks() else NO_RUNBOOKS)
        if found.nearest:
            blocks.append('For "{}" alone, there is {}.'.format(*found.nearest))
    held = {one.id for one in found.incidents}
    if found.unread:
        blocks.append("The history could not be read.")
    elif missing := [id_ for id_ in wish.ids if id_ not in held]:
        blocks.append(
            f"The history does not cover that: it has no {', '.join(missing)}. {_LISTING}"
        )
    elif wish.history and not held - {*wish.ids}:
        other = "other " * bool(turn.focus.subject.incident or wish.ids)
        like = f' like "{about}"' * bool(about)
        blocks.append(f"The history does not cover that: it has no {other}incident{like}.")
    elif held and not wish.ids:
        blocks.append(f'Past incidents like "{about}":' if about else "The latest incidents:")
    blocks += [described(one, turn) for one in found.incidents]
    return "\n\n".join(filter(None, blocks))


def described(incident: PastIncident, turn: Turn) -> str:
    when = datetime.fromtimestamp(incident.time, turn.bench.clock(turn.focus.defaults)[1])
    lines = [f"{incident.id}, {when:%Y-%m-%d %H:%M %Z}: {one_line(incident.summary, 400)}"]
    lines += [f"  Logs: {one_line(template, 200)}" for template in incident.logs[:1]]
    if incident.cause:
        lines.append(f"  Cause: {incident.cause}")
    record = f"No fix is recorded. To add it: opsagent history resolve {incident.id} --fix …"
    return "\n".join([*lines, f"  Fix: {incident.fix}" if incident.fix else f"  {record}"])


def citations_of(
    sections: Sequence[RunbookSection], incidents: Sequence[PastIncident]
) -> tuple[Citation, ...]:
    return (
        *(Citation(kind="runbook", text=s.place, file=s.file, heading=s.heading) for s in sections),
        *(Citation(kind="incident", text=one.id, id=one.id) for one in incidents),
    )


def is_asked_for(question: str) -> bool:
    return bool(named("all_runbooks").search(folded(question)))


def of_runbooks(turn: Turn) -> RoleReply:
    if names := [one_line(name) for name in turn.bench.runbook_files(turn.context)]:
        text = f"I have {counted(len(names), 'runbook')}: {listed(names, _MAX_NAMED)}."
    else:
        text = "I found no runbook." if turn.bench.has_runbooks() else NO_RUNBOOKS
    outcome = Outcome.ANSWERED if names else Outcome.NOT_COVERED
    return RoleReply(Part(role=Role.KNOWLEDGE, question=turn.question, outcome=outcome, text=text))


def play(turn: Turn) -> RoleReply:
    if is_asked_for(turn.question):
        return of_runbooks(turn)
    if (focus := turn.focus).trouble.kind:
        turn = replace(turn, focus=focus.model_copy(update={"subject": focus.trouble}))
    wish = read_search_request(turn)
    found = look_up(wish, turn)
    part = Part(
        role=Role.KNOWLEDGE,
        question=turn.question,
        outcome=Outcome.ANSWERED if found.sections or found.incidents else Outcome.NOT_COVERED,
        text=turn.context.mask(text(wish, found, turn)),
        citations=citations_of(found.sections[:1], found.incidents),
    )
    handoff = None
    if turn.voice and not (wish.ids and not found.incidents):
        part, handoff = consulted(turn, turn.voice, found, part)
    subject = _subject(found, turn.focus.subject) if wish.ids else None
    note = KnowledgeMemory(
        words="" if wish.ids or wish.about_subject else found.words,  # else the subject says it
        history=(wish.history or bool(wish.ids)) and not wish.runbooks,
        incidents=tuple(one.id for one in part.citations if one.id),
        subject=subject or turn.focus.subject,
    )
    return RoleReply(part, handoff, note, subject)


def _subject(found: SearchResults, current: CurrentSubject) -> CurrentSubject | None:
    """An incident that is asked for by its id is what "it" means next."""
    if len(found.incidents) != 1 or (incident := found.incidents[0]).id == current.incident:
        return None
    return subject_of(incident)


def ungrounded(answer: str, source: str) -> str | None:
    flat, commands = _flat(source), _code(source)
    prose = _CODE.sub(", ", answer)
    for command in [*_code(answer), *map(_flat, _BARE_COMMAND.findall(prose))]:
        # Without its end, such as a --dry-run or a WHERE, it is another command.
        cut = " " in command and any(one.startswith(f"{command} ") for one in commands)
        if command not in commands and (cut or not _within(command, flat)):
            return "a command"
    if not all(_within(address, flat) for address in _ADDRESS.findall(prose)):
        return "an address"
    known = _figures(source)
    known |= {(number, None) for number, _ in known}
    return None if _figures(prose) <= known else "a figure"


def _flat(text: str) -> str:
    return " ".join(text.replace("\\\n", " ").split())


def _within(part: str, whole: str) -> bool:
    return bool(re.search(rf"(?<![\w/-]){re.escape(part)}(?![\w/-])", whole, re.A))


def _code(text: str) -> list[str]:
    found = _CODE.findall(text.replace("\\\n", " "))
    lines = (line for block, span in found for line in (block.split("\n") if block else [span]))
    return [flat for line in lines if (flat := _flat(line).removeprefix("$ ").rstrip(";"))]


def _figures(text: str) -> set[tuple[str, str | None]]:
    found = _FIGURE.findall(fold(_LIST_NUMBER.sub(" ", text)))
    return {(number.replace(",", ""), _UNIT.get(unit)) for number, unit in found}


class _SearchArguments(BaseModel):
    words: str = Field(min_length=1, max_length=200, description="Two or three key words.")


class _KnowledgeReply(ModelHandoff):
    answer: str = ""
    citations: list[str] = Field(default_factory=list)


@dataclass
class _ShownResults:
    turn: Turn
    tokens: int  # for one search's results
    sections: dict[str, RunbookSection] = field(default_factory=dict)
    incidents: dict[str, PastIncident] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)

    def show(self, sections: list[RunbookSection], incidents: list[PastIncident]) -> list[str]:
        """What does not fit is not shown, and so cannot be cited."""
        lines: list[str] = []
        for one in incidents:
            self.incidents[one.id] = one
            lines += self._fit(one.id, described(one, self.turn), lines)
        for section in sections:
            known = (id_ for id_, other in self.sections.items() if other == section)
            self.sections[id_ := next(known, f"S{len(self.sections) + 1}")] = section
            lines += self._fit(id_, f"{id_} {section.heading}\n{section.text}", lines)
        return lines

    def _fit(self, id_: str, text: str, before: list[str]) -> list[str]:
        whole = self.turn.context.mask(text).split("\n")
        if len(kept := fitted([*before, *whole], self.tokens)[len(before) :]) < 2:
            return []
        self.texts[id_] = "\n".join(whole).removeprefix(id_)
        return kept + ["[cut short]"] * (len(kept) < len(whole))

    def tools(self) -> list[RoleTool]:
        turn = self.turn

        def runbooks(search: _SearchArguments) -> list[str]:
            return self.show(turn.bench.runbook_sections(search.words, MAX, turn.context), [])

        def incidents(search: _SearchArguments) -> list[str]:
            return self.show([], incidents_about(search.words, turn))

        return [
            RoleTool(
                "search_runbooks", "Finds sections of the runbooks.", _SearchArguments, runbooks
            ),
            RoleTool(
                "search_incidents", "Finds past incidents and fixes.", _SearchArguments, incidents
            ),
        ]


def consulted(
    turn: Turn, voice: RoleModel, found: SearchResults, quoted: Part
) -> tuple[Part, Handoff | None]:
    """`quoted` stands where the model fails, finds nothing, or adds to the material."""
    shown = _ShownResults(turn, voice.room)
    material = "\n".join(shown.show(found.sections, found.incidents))
    said = voice.consult(
        turn.question, material or "Nothing was found yet.", _KnowledgeReply, shown.tools()
    )
    if said is None:
        return quoted, None
    answer = turn.context.mask(said.answer).strip()
    cited = list(dict.fromkeys(id_.strip(" []").upper() for id_ in said.citations))
    if not answer or not (cited or quoted.citations):
        return quoted, said.handoff
    if fault := _fault(answer, cited, shown):
        turn.context.note_gap(f"The model's answer was left out: {fault}.")
        return quoted, said.handoff
    citations = citations_of(
        [shown.sections[id_] for id_ in cited if id_ in shown.sections],
        [shown.incidents[id_] for id_ in cited if id_ in shown.incidents],
    )
    text = "\n".join([answer, "", *(f"From {one.text}." for one in citations)])
    update = {"text": text, "citations": citations, "by_model": True, "outcome": Outcome.ANSWERED}
    return quoted.model_copy(update=update), said.handoff


def _fault(answer: str, cited: list[str], shown: _ShownResults) -> str | None:
    if not cited:
        return "it cites nothing"
    if unseen := [id_ for id_ in cited if id_ not in shown.texts]:
        return f"it cites {one_line(unseen[0], 40)}, which it was not shown"
    if len(answer) > _MAX_CHARACTERS:
        return "it is too long"
    for id_ in sorted(cited, key=len, reverse=True):
        answer = answer.replace(id_, " ")
    # The made-up part is not repeated, as someone in a hurry might run it.
    what = ungrounded(answer, "\n".join(shown.texts[id_] for id_ in cited))
    return what and f"it has {what} that is not in what it cites"
