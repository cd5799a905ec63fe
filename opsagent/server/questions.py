"""Answers one caller, on a desk of its own."""

from dataclasses import dataclass

from opsagent.app.conversation import converse
from opsagent.app.history import save_report
from opsagent.app.investigation import prepare
from opsagent.app.runtime import ServerRuntime
from opsagent.conversation.state import MemoryStore
from opsagent.domain.answer import Outcome
from opsagent.render.shared import answer_json, as_json
from opsagent.server.journal import ServerLog
from opsagent.server.shapes import AskRequest, InvestigateRequest
from opsagent.timeparse.parse import TimeFlags
from opsagent.util.concurrency import Deadline


def answer_investigation(
    standing: ServerRuntime, journal: ServerLog, asked: InvestigateRequest, cancel: Deadline
) -> str:
    desk = standing.for_a_run(asked.services)
    ready = prepare(desk, asked.question, TimeFlags(asked.at, asked.since, asked.start, asked.end))
    report = save_report(ready.unfiled(lambda event: None, cancel), desk)
    journal.note_report(report, "investigate")
    return as_json(report)


def answer_question(
    standing: ServerRuntime, journal: ServerLog, asked: AskRequest, cancel: Deadline
) -> str:
    talk = converse(standing.for_a_run(), asked.conversation, TimeFlags(), journal.say)
    talk.shelves = _CancellableStore(talk.shelves, cancel)
    with Deadline.all_within(cancel):
        answer = talk.ask(asked.question)
    for part in answer.parts:
        if part.report:
            journal.note_report(part.report, "ask")
        elif part.outcome is Outcome.FAILED:
            journal.say(f"The {part.role} role failed. {part.text}")
    return answer_json(answer, indent=2)


@dataclass(frozen=True, slots=True)
class _CancellableStore:
    """A conversation must not remember an answer that its caller never got."""

    shelves: MemoryStore
    cancel: Deadline

    def load(self, owner: str) -> str | None:
        return self.shelves.load(owner)

    def save(self, texts: dict[str, str]) -> None:
        self.cancel.check()
        self.shelves.save(texts)
