"""What travels with every request that a task makes."""

from collections.abc import Callable
from dataclasses import dataclass, field

from opsagent.domain.deadline import Deadline
from opsagent.domain.events import Listener, QuerySent
from opsagent.domain.evidence import Gap


@dataclass(slots=True)
class Context:
    task_id: str
    deadline: Deadline
    emit: Listener = lambda event: None
    mask: Callable[[str], str] = str  # gaps and queries quote sources, so they pass through it
    gaps: list[Gap] = field(default_factory=list)
    last_source: str = ""  # whom a timeout was waiting for

    def sending(self, source: str, query: str) -> None:
        self.deadline.check()
        self.last_source = source
        self.emit(QuerySent(self.task_id, self.mask(source), self.mask(query)))

    def note_gap(self, text: str, *, partial: bool = False) -> None:
        self.gaps.append(Gap(text=self.mask(text), partial=partial))
