"""What a role is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from opsagent.conversation.focus import CurrentSubject, Defaults, Focus
from opsagent.conversation.memory import Memory
from opsagent.conversation.workbench import ConversationBackend
from opsagent.domain.answer import Part, Role
from opsagent.domain.events import Context

if TYPE_CHECKING:
    from opsagent.conversation.voice import RoleModel


class Handoff(BaseModel):
    """The next role gets this question, and nothing else of what was said."""

    to: Role
    question: str = Field(min_length=1, max_length=500)


def _or_none(value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
    try:
        return parse(value)
    except ValidationError:
        return None


class ModelHandoff(BaseModel):
    """The base of each role's reply from a model. A hand-off that does not parse is none."""

    handoff: Annotated[Handoff | None, WrapValidator(_or_none)] = None


@dataclass(frozen=True, slots=True)
class RouteStep:
    """A role, and its share of the question."""

    role: Role
    question: str
    follows_up: bool = False  # "and the payment service?": it completes this role's last question
    waits: bool = False  # it is about what the leg before it finds, so it runs after that one


@dataclass(frozen=True, slots=True)
class Turn:
    leg: RouteStep
    focus: Focus
    memory: Memory  # this role's own
    bench: ConversationBackend
    context: Context  # its gaps are the answer's
    voice: "RoleModel | None"  # None with no model

    @property
    def question(self) -> str:
        return self.leg.question


@dataclass(frozen=True, slots=True)
class RoleReply:
    part: Part
    handoff: Handoff | None = None
    note: BaseModel | None = None  # for its memory; None keeps the last one
    subject: CurrentSubject | None = None
    defaults: Defaults | None = None  # heeded only from reception
    # Saves what must not outlast a cancelled question, and gives the reply that then holds.
    settle: "Callable[[], RoleReply] | None" = None


Play = Callable[[Turn], RoleReply]
