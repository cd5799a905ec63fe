"""What each role remembers of one conversation. No role is ever given another's."""

from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from opsagent.domain.model import Model

Kept = TypeVar("Kept", bound=BaseModel)

MAX_EXCHANGES = 12
_MAX_CHARACTERS = 1200


class PastTurn(Model):
    question: str
    answer: str


class Memory(Model):
    exchanges: tuple[PastTurn, ...] = ()  # oldest first
    note: str = ""  # the JSON of a model that the role chooses

    def noted(self, shape: type[Kept]) -> Kept | None:
        return read(shape, self.note)

    def after(self, question: str, answer: str, note: BaseModel | None) -> "Memory":
        latest = PastTurn(question=question[:_MAX_CHARACTERS], answer=answer[:_MAX_CHARACTERS])
        return Memory(
            exchanges=(*self.exchanges, latest)[-MAX_EXCHANGES:],
            note=self.note if note is None else note.model_dump_json(),
        )


def read(shape: type[Kept], text: str | None) -> Kept | None:
    try:
        return shape.model_validate_json(text) if text else None
    except ValidationError:
        return None


class MemoryStore(Protocol):
    """Those of one conversation in one context, by the name of a role, `router` or `focus`."""

    def load(self, owner: str) -> str | None: ...

    def save(self, texts: dict[str, str]) -> None:
        """All or none."""


@dataclass
class InMemoryStore:
    """For a conversation with no name, which ends with its process."""

    texts: dict[str, str] = field(default_factory=dict)

    def load(self, owner: str) -> str | None:
        return self.texts.get(owner)

    def save(self, texts: dict[str, str]) -> None:
        self.texts |= texts
