"""The knowledge role: answers from runbooks and past incidents."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from pydantic import BaseModel, Field

from opsagent.agents.briefing import lines_that_fit
from opsagent.analysis.service_names import fold
from opsagent.conversation.cues import named_pattern, normalise
from opsagent.conversation.knowledge_search import (
    MAX_RESULTS,
    KnowledgeMemory,
    SearchRequest,
    SearchResults,
    incidents_about,
    look_up,
    read_search_request,
    subject_of,
)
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

_NO_RUNBOOKS = (
    "No runbooks are connected, so the material does not cover that. To add some, give a folder "
    "of Markdown or text with --runbooks DIR, or set OPSAGENT_RUNBOOKS."
)
_HISTORY_HINT = "`opsagent history list` shows what is stored."

_MAX_LISTED_RUNBOOKS = 60

_CODE = re.compile(r"```[^\n`]*\n(.*?)```|`+([^`]+)`+", re.S)
_LIST_NUMBER = re.compile(r"(?:^\s*|(?<=[.:;] )|(?<=[。：；]))\d{1,2}(?:[.)] |、)", re.M)
_FIGURE = re.compile(r"(\d+(?:[.,]\d+)*)[ -]?(%|[a-z]+|分钟|小时|秒|天)?")
_UNIT_WORDS = {
    "%": "% percent",
    "ms": "ms millisecond milliseconds",
    "s": "s sec secs second seconds 秒",
    "min": "m min mins minute minutes 分钟",
    "h": "h hr hour hours 小时",
    "d": "d day days 天",
    "mb": "mb mi mib",
    "gb": "g gb gi gib",
}
_UNIT_BY_WORD = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}
# A command outside backticks: a known tool, or any word before a flag, up to the clause's end.
_BARE_COMMAND = re.compile(
    r"(?:(?<![\w-])(?:kubectl|helm|docker|systemctl|sudo|rm|pkill|curl|wget|ssh|psql|redis-cli|aws"
    r"|gcloud|terraform|git|chmod|DROP|DELETE|TRUNCATE|ALTER|UPDATE|SELECT|FLUSH\w+)\b"
    r"|[\w.-]+(?= --?[a-z0-9]))(?:(?![.,;:)](?:\s|$))[ -~])*",
    re.A,
)
_ADDRESS = re.compile(r"(?:\w+://|(?<![\w/])[.~]?/(?=[a-z]))[!-~]*[\w/]", re.A)

_MAX_ANSWER_LENGTH = 1500


def respond(turn: Turn) -> RoleReply:
    if _asks_for_runbook_list(turn.question):
        return _list_runbooks(turn)
    if (focus := turn.focus).trouble.kind:
        turn = replace(turn, focus=focus.model_copy(update={"subject": focus.trouble}))
    request = read_search_request(turn)
    results = look_up(request, turn)
    part = Part(
        role=Role.KNOWLEDGE,
        question=turn.question,
        outcome=Outcome.ANSWERED if results.sections or results.incidents else Outcome.NOT_COVERED,
        text=turn.context.mask(_quoted_answer(request, results, turn)),
        citations=_citations(results.sections[:1], results.incidents),
    )
    handoff = None
    if turn.role_model and not (request.ids and not results.incidents):
        part, handoff = _ask_model(turn, turn.role_model, results, part)
    subject = _new_subject(results, turn.focus.subject) if request.ids else None
    note = KnowledgeMemory(
        words="" if request.ids or request.about_subject else results.words,  # the subject has them
        history=(request.history or bool(request.ids)) and not request.runbooks,
        incidents=tuple(cited.id for cited in part.citations if cited.id),
        subject=subject or turn.focus.subject,
    )
    return RoleReply(part, handoff, note, subject)


def _asks_for_runbook_list(question: str) -> bool:
    return bool(named_pattern("all_runbooks").search(normalise(question)))


def _list_runbooks(turn: Turn) -> RoleReply:
    if names := [one_line(name) for name in turn.backend.runbook_files(turn.context)]:
        text = f"I have {counted(len(names), 'runbook')}: {listed(names, _MAX_LISTED_RUNBOOKS)}."
    else:
        text = "I found no runbook." if turn.backend.has_runbooks() else _NO_RUNBOOKS
    outcome = Outcome.ANSWERED if names else Outcome.NOT_COVERED
    return RoleReply(Part(role=Role.KNOWLEDGE, question=turn.question, outcome=outcome, text=text))


def _new_subject(results: SearchResults, current: CurrentSubject) -> CurrentSubject | None:
    """Return the incident that was asked for by id, which "it" then refers to."""
    if len(results.incidents) != 1 or (incident := results.incidents[0]).id == current.incident:
        return None
    return subject_of(incident)


def _quoted_answer(request: SearchRequest, results: SearchResults, turn: Turn) -> str:
    """Write the answer without a model, by quoting the runbooks and incidents."""
    blocks, about = [], one_line(results.words.replace(",", ""), 80)
    if results.sections:
        best, *others = results.sections
        blocks += [f"From {best.place}:", best.text]
        blocks += ["\n".join(f"See also {section.place}." for section in others)]
    elif request.runbooks:
        uncovered = f'The runbooks do not cover that: no section is about "{about}".'
        blocks.append(uncovered if turn.backend.has_runbooks() else _NO_RUNBOOKS)
        if results.nearest:
            blocks.append('For "{}" alone, there is {}.'.format(*results.nearest))
    found_ids = {incident.id for incident in results.incidents}
    if results.history_failed:
        blocks.append("The history could not be read.")
    elif missing := [id_ for id_ in request.ids if id_ not in found_ids]:
        blocks.append(
            f"The history does not cover that: it has no {', '.join(missing)}. {_HISTORY_HINT}"
        )
    elif request.history and not found_ids - {*request.ids}:
        other = "other " * bool(turn.focus.subject.incident or request.ids)
        like = f' like "{about}"' * bool(about)
        blocks.append(f"The history does not cover that: it has no {other}incident{like}.")
    elif found_ids and not request.ids:
        blocks.append(f'Past incidents like "{about}":' if about else "The latest incidents:")
    blocks += [_describe_incident(incident, turn) for incident in results.incidents]
    return "\n\n".join(filter(None, blocks))


def _describe_incident(incident: PastIncident, turn: Turn) -> str:
    when = datetime.fromtimestamp(incident.time, turn.backend.clock(turn.focus.defaults)[1])
    lines = [f"{incident.id}, {when:%Y-%m-%d %H:%M %Z}: {one_line(incident.summary, 400)}"]
    lines += [f"  Logs: {one_line(template, 200)}" for template in incident.logs[:1]]
    if incident.cause:
        lines.append(f"  Cause: {incident.cause}")
    record = f"No fix is recorded. To add it: opsagent history resolve {incident.id} --fix …"
    return "\n".join([*lines, f"  Fix: {incident.fix}" if incident.fix else f"  {record}"])


def _citations(
    sections: Sequence[RunbookSection], incidents: Sequence[PastIncident]
) -> tuple[Citation, ...]:
    return (
        *(Citation(kind="runbook", text=s.place, file=s.file, heading=s.heading) for s in sections),
        *(Citation(kind="incident", text=past.id, id=past.id) for past in incidents),
    )


class _SearchArguments(BaseModel):
    words: str = Field(min_length=1, max_length=200, description="Two or three key words.")


class _KnowledgeReply(ModelHandoff):
    answer: str = ""
    citations: list[str] = Field(default_factory=list)


@dataclass
class _ShownResults:
    """The material that the model has been shown, and the tools that find more."""

    turn: Turn
    tokens: int  # for one search's results
    sections: dict[str, RunbookSection] = field(default_factory=dict)
    incidents: dict[str, PastIncident] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)

    def show(self, sections: list[RunbookSection], incidents: list[PastIncident]) -> list[str]:
        """Return the lines to show. What does not fit is left out, and cannot be cited."""
        lines: list[str] = []
        for incident in incidents:
            self.incidents[incident.id] = incident
            lines += self._fit(incident.id, _describe_incident(incident, self.turn), lines)
        for section in sections:
            known = (id_ for id_, other in self.sections.items() if other == section)
            self.sections[id_ := next(known, f"S{len(self.sections) + 1}")] = section
            lines += self._fit(id_, f"{id_} {section.heading}\n{section.text}", lines)
        return lines

    def _fit(self, id_: str, text: str, before: list[str]) -> list[str]:
        whole = self.turn.context.mask(text).split("\n")
        if len(kept := lines_that_fit([*before, *whole], self.tokens)[len(before) :]) < 2:
            return []
        self.texts[id_] = "\n".join(whole).removeprefix(id_)
        return kept + ["[cut short]"] * (len(kept) < len(whole))

    def tools(self) -> list[RoleTool]:
        turn = self.turn

        def runbooks(search: _SearchArguments) -> list[str]:
            return self.show(
                turn.backend.runbook_sections(search.words, MAX_RESULTS, turn.context), []
            )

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


def _ask_model(
    turn: Turn, role_model: RoleModel, results: SearchResults, quoted: Part
) -> tuple[Part, Handoff | None]:
    """Let the model answer. Keep `quoted` if it fails, finds nothing or invents something."""
    shown = _ShownResults(turn, role_model.max_prompt_tokens)
    material = "\n".join(shown.show(results.sections, results.incidents))
    reply = role_model.consult(
        turn.question, material or "Nothing was found yet.", _KnowledgeReply, shown.tools()
    )
    if reply is None:
        return quoted, None
    answer = reply.answer.strip()
    cited = list(dict.fromkeys(id_.strip(" []").upper() for id_ in reply.citations))
    if not answer or not (cited or quoted.citations):
        return quoted, reply.handoff
    if reason := _rejection_reason(answer, cited, shown):
        turn.context.note_gap(f"The model's answer was left out: {reason}.")
        return quoted, reply.handoff
    citations = _citations(
        [shown.sections[id_] for id_ in cited if id_ in shown.sections],
        [shown.incidents[id_] for id_ in cited if id_ in shown.incidents],
    )
    text = "\n".join([answer, "", *(f"From {citation.text}." for citation in citations)])
    update = {"text": text, "citations": citations, "by_model": True, "outcome": Outcome.ANSWERED}
    return quoted.model_copy(update=update), reply.handoff


def _rejection_reason(answer: str, cited: list[str], shown: _ShownResults) -> str | None:
    if not cited:
        return "it cites nothing"
    if unknown := [id_ for id_ in cited if id_ not in shown.texts]:
        return f"it cites {one_line(unknown[0], 40)}, which it was not shown"
    if len(answer) > _MAX_ANSWER_LENGTH:
        return "it is too long"
    for id_ in sorted(cited, key=len, reverse=True):
        answer = answer.replace(id_, " ")
    # Do not quote the invented part, as someone in a hurry might run it.
    what = unsupported_content(answer, "\n".join(shown.texts[id_] for id_ in cited))
    return what and f"it has {what} that is not in what it cites"


def unsupported_content(answer: str, source: str) -> str | None:
    """Name what the answer has and its source lacks: a command, an address or a figure."""
    flat, commands = _flatten(source), _code_lines(source)
    prose = _CODE.sub(", ", answer)
    for command in [*_code_lines(answer), *map(_flatten, _BARE_COMMAND.findall(prose))]:
        # A command that has lost its end, such as --dry-run or WHERE, is a different command.
        cut = " " in command and any(full.startswith(f"{command} ") for full in commands)
        if command not in commands and (cut or not _contains_token(command, flat)):
            return "a command"
    if not all(_contains_token(address, flat) for address in _ADDRESS.findall(prose)):
        return "an address"
    known = _figures(source)
    known |= {(number, None) for number, _ in known}
    return None if _figures(prose) <= known else "a figure"


def _flatten(text: str) -> str:
    return " ".join(text.replace("\\\n", " ").split())


def _contains_token(part: str, whole: str) -> bool:
    return bool(re.search(rf"(?<![\w/-]){re.escape(part)}(?![\w/-])", whole, re.A))


def _code_lines(text: str) -> list[str]:
    matches = _CODE.findall(text.replace("\\\n", " "))
    lines = (line for block, span in matches for line in (block.split("\n") if block else [span]))
    return [flat for line in lines if (flat := _flatten(line).removeprefix("$ ").rstrip(";"))]


def _figures(text: str) -> set[tuple[str, str | None]]:
    matches = _FIGURE.findall(fold(_LIST_NUMBER.sub(" ", text)))
    return {(number.replace(",", ""), _UNIT_BY_WORD.get(unit)) for number, unit in matches}
