"""A model searches in other words and answers briefly. Code checks it against what it was shown."""

from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from opsagent.agents.tool_loop import fitted
from opsagent.conversation.roles.knowledge import quoting
from opsagent.conversation.roles.knowledge.grounding import ungrounded
from opsagent.conversation.roles.knowledge.looking import MAX, SearchResults, incidents_about
from opsagent.conversation.turn import Handoff, ModelHandoff, Turn
from opsagent.conversation.voice import RoleModel, RoleTool
from opsagent.domain.answer import Outcome, Part
from opsagent.domain.report import PastIncident, RunbookSection
from opsagent.util.text import one_line

_MAX_CHARACTERS = 1500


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
            lines += self._fit(one.id, quoting.described(one, self.turn), lines)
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
    citations = quoting.citations_of(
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
