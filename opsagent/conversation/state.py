"""What a role is given: the turn, its memory, its model session and the backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.resources import files
from typing import Annotated, Any, Protocol, TypeVar
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from opsagent.agents.skills import Skills, prompt_for
from opsagent.agents.tool_loop import fitted
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.answer import Part, Role
from opsagent.domain.diagnosis import Kind
from opsagent.domain.events import Context, SkillsGiven
from opsagent.domain.evidence import Firing, Gap
from opsagent.domain.model import Model
from opsagent.domain.report import PastIncident, Report, RunbookSection
from opsagent.domain.scope import Scope
from opsagent.errors import ModelError, OpsagentError, SourceError
from opsagent.llm.chat import ChatReply, ChatRequest, Json, ToolCall, estimated_tokens, user
from opsagent.llm.client import json_objects
from opsagent.llm.session import Session, answer_to, arguments_for, spec_of, tool_named
from opsagent.settings.schema import Settings
from opsagent.sources.protocols import Sources
from opsagent.timeparse.grammar import AskedTime
from opsagent.util.text import one_line

MAX_EXCHANGES = 12
_MAX_CHARACTERS = 1200

_CALLS_A_ROUND = 2


class Defaults(Model):
    """What a question means where it does not say. Only reception changes them, when told to."""

    services: tuple[str, ...] = ()
    window: str | None = None  # in a question's words, read anew each time: "last 2 hours"
    zone: str | None = None


class CurrentSubject(Model):
    """What "it" and "then" mean: the service, time and trouble that were last talked about."""

    services: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None
    kind: Kind | None = None
    incident: str | None = None  # its id in the history


class Focus(Model):
    defaults: Defaults = Defaults()
    subject: CurrentSubject = CurrentSubject()
    trouble: CurrentSubject = (
        CurrentSubject()
    )  # the subject, were it not for questions for a number

    def describe(self, zone: ZoneInfo) -> str:
        defaults, subject, then = self.defaults, self.subject, None
        if (start := subject.start) is not None and (end := subject.end) is not None:
            then = Scope(start=start, end=end, baseline_start=start, timezone=zone.key).describe()
        it = filter(None, [*subject.services, subject.kind, subject.incident])
        rows = {
            "Service": ", ".join(defaults.services),
            "Window": defaults.window,
            "Zone": zone.key,
            '"It"': ", ".join(it),
            '"Then"': then,
        }
        return "\n".join(f"{name:<8} {value or 'not set'}" for name, value in rows.items())


Kept = TypeVar("Kept", bound=BaseModel)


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


@dataclass(frozen=True, slots=True)
class ResolvedScope:
    """Sources that are ready for one question, and what that question is about."""

    sources: Sources  # masked
    scope: Scope
    names: ServiceNames
    now: float

    def check_sources(self, context: Context) -> None:
        """A server that is down lists no services either. Asked again, it says what is wrong."""
        for source in self.sources.all:
            if source.services(self.scope.with_baseline, context):
                raise SourceError(f"{source.name} was slow to list its services.", "Ask again.")


class ConversationBackend(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def mask(self) -> Callable[[str], str]: ...

    def clock(self, defaults: Defaults) -> tuple[float, ZoneInfo]:
        """The present and the zone. Raises `UsageError` for a zone that does not exist."""

    def connected(self) -> list[str]:
        """The names of the sources, runbook folders and model. Asks no server."""

    def locate(self, question: str, defaults: Defaults, context: Context) -> ResolvedScope:
        """Lists the services. Raises `UsageError` with no source, or for an unreadable time."""

    def investigate(
        self, question: str, defaults: Defaults, context: Context, when: AskedTime | None = None
    ) -> Report:
        """As `opsagent investigate` does, but unsaved. `when` overrides any time in its words."""

    def filed(self, report: Report) -> Report:
        """Saves it in the history, and adds similar past incidents."""

    def firing(self, context: Context) -> Firing | None:
        """What fires in Alertmanager, if one is configured."""

    def has_runbooks(self) -> bool:
        """Whether any folder is named."""

    def runbook_files(self, context: Context) -> list[str]: ...

    def runbook_sections(self, words: str, most: int, context: Context) -> list[RunbookSection]:
        """Good matches only, best first."""

    def past_incidents(
        self, words: str, services: Sequence[str], kind: Kind | None, most: int, context: Context
    ) -> list[PastIncident]:
        """Of this context: good matches only, best first. With nothing to match, the latest."""

    def past_incident(self, id_: str, context: Context) -> PastIncident | None: ...


def prompt_text(name: str) -> str:
    return files(__package__).joinpath(f"prompts/{name}.md").read_text("utf-8").strip()


Shape = TypeVar("Shape", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class RoleTool:
    name: str
    description: str
    arguments: type[BaseModel]
    run: Callable[[Any], Sequence[str]]  # lines for the model; an `OpsagentError` is a refusal


@dataclass(frozen=True)
class RoleModel:
    role: str
    memory: Memory
    session: Session
    skills: Skills
    context: Context

    @property
    def room(self) -> int:
        """The tokens that the text of `consult` may take."""
        return self.session.room // 3

    def consult(
        self, question: str, text: str, shape: type[Shape], tools: Sequence[RoleTool] = ()
    ) -> Shape | None:
        """`text` is what code has found for it. None, and a gap, where the model fails."""
        try:
            return self._consult(self._opening(question, text, tools), shape, tools)
        except ModelError as error:
            self.context.gaps.append(Gap.of_model(self.role, error))
            return None

    def _opening(self, question: str, text: str, tools: Sequence[RoleTool]) -> ChatRequest:
        room = self.session.room
        if chosen := self.skills.choose(self.role, question, room // 10):
            self.context.emit(SkillsGiven(self.role, tuple(skill.name for skill in chosen)))
        prompt = prompt_for(self.role, prompt_text(self.role), [skill.text for skill in chosen])
        latest = (f"Q: {one.question}\nA: {one.answer}" for one in self.memory.exchanges[::-1])
        earlier = fitted((one_line(one, 500) for one in latest), room // 6)[::-1]
        lines = [*["Earlier:"] * bool(earlier), *earlier, f"Question: {one_line(question, 600)}"]
        return ChatRequest(prompt, [user("\n".join([*lines, text]))], tuple(map(spec_of, tools)))

    def _consult(
        self, question: ChatRequest, shape: type[Shape], tools: Sequence[RoleTool]
    ) -> Shape:
        limits, reply = self.session.limits, None
        calls_left = limits.tool_calls if tools else 0
        for _ in range(limits.rounds):
            spare = self.session.room - question.tokens
            if calls_left <= 0 or spare < self.session.room // 10:
                break
            if not (reply := self.session.ask(question, self.context)).tool_calls:
                break
            calls = reply.tool_calls[: min(calls_left, _CALLS_A_ROUND)]
            said, reply = replace(reply, text="", tool_calls=calls), None
            question.messages.extend(self._round(said, tools, spare))
            calls_left -= len(calls)
        return self.session.answer(question, shape, self.context, given=reply, last=True)

    def _round(self, said: ChatReply, tools: Sequence[RoleTool], tokens: int) -> list[Json]:
        messages = [said.as_message()]
        each = (tokens - estimated_tokens(messages)) // (len(said.tool_calls) + 1)
        for call in said.tool_calls:
            result = answer_to(call, partial(_run, call, tools, each), self.context, OpsagentError)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return messages


def _run(call: ToolCall, tools: Sequence[RoleTool], tokens: int) -> str:
    tool = tool_named(call.name, tools)
    lines = tool.run(arguments_for(tool, next(json_objects(call.arguments), {})))
    return "\n".join(fitted(lines, tokens))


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
