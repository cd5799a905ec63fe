"""What a role is given and returns: the turn, its memory, its model session and the backend.

`Focus`, `Memory` and the roles' notes are stored as JSON, so their field names must not change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import Annotated, Any, Protocol, TypeVar
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from opsagent.agents.briefing import lines_that_fit
from opsagent.agents.skills import Skills, build_prompt, load_prompt
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.answer import Part, Role
from opsagent.domain.diagnosis import AnyKind, Kind
from opsagent.domain.events import Context, SkillsGiven
from opsagent.domain.evidence import FiringAlerts, Gap
from opsagent.domain.model import Model
from opsagent.domain.report import PastIncident, Report, RunbookSection
from opsagent.domain.scope import Scope
from opsagent.errors import ModelError, OpsagentError, SourceError
from opsagent.llm.chat import ChatReply, ChatRequest, Json, ToolCall, estimated_tokens, user_message
from opsagent.llm.client import json_objects
from opsagent.llm.session import (
    Session,
    find_tool,
    run_tool_call,
    tool_definition,
    validate_arguments,
)
from opsagent.settings.schema import Settings
from opsagent.sources.protocols import Feed, Record, Sources
from opsagent.timeparse.grammar import AskedTime
from opsagent.util.text import one_line
from opsagent.util.units import Span

MAX_EXCHANGES = 12
MAX_HANDOFF_LENGTH = 500
_MAX_REMEMBERED_LENGTH = 1200
_MAX_CALLS_PER_ROUND = 2

_ModelT = TypeVar("_ModelT", bound=BaseModel)


class Defaults(Model):
    """Values for what a question leaves out. Only reception changes them, on request."""

    services: tuple[str, ...] = ()
    window: str | None = None  # such as "last 2 hours"; parsed again for each question
    zone: str | None = None


class CurrentSubject(Model):
    """What "it" and "then" mean: the service, time and trouble that were last talked about."""

    services: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None
    kind: AnyKind | None = None
    incident: str | None = None  # its id in the history
    # When the trouble began and ended, if a report dated it.
    onset: float | None = None
    ended: float | None = None

    @property
    def period(self) -> Span | None:
        """The time that a follow-up is about: the trouble's own, or else the whole window."""
        if self.start is None or self.end is None:
            return None
        start, end = self.onset or self.start, self.ended or self.end
        return Span(start, end) if start < end else Span(self.start, self.end)


def describe_window(window: Span, zone: ZoneInfo) -> str:
    start, end = window.start, window.end
    return Scope(start=start, end=end, baseline_start=start, timezone=zone.key).describe()


class Focus(Model):
    """The defaults and the current subject. This is the only state that the roles share."""

    defaults: Defaults = Defaults()
    subject: CurrentSubject = CurrentSubject()
    trouble: CurrentSubject = CurrentSubject()  # like `subject`, but queries do not change it

    def describe(self, zone: ZoneInfo) -> str:
        defaults, subject, then = self.defaults, self.subject, None
        if (start := subject.start) is not None and (end := subject.end) is not None:
            then = describe_window(Span(start, end), zone)
        it = filter(None, [*subject.services, subject.kind, subject.incident])
        rows = {
            "Service": ", ".join(defaults.services),
            "Window": defaults.window,
            "Zone": zone.key,
            '"It"': ", ".join(it),
            '"Then"': then,
        }
        return "\n".join(f"{name:<8} {value or 'not set'}" for name, value in rows.items())


class PastTurn(Model):
    question: str
    answer: str


class Memory(Model):
    """What one role remembers of a conversation. No role sees another role's memory."""

    exchanges: tuple[PastTurn, ...] = ()  # oldest first
    note: str = ""  # the role's own state, as the JSON of a pydantic model

    def read_note(self, shape: type[_ModelT]) -> _ModelT | None:
        return parse_stored(shape, self.note)

    def with_turn(self, question: str, answer: str, note: BaseModel | None) -> "Memory":
        latest = PastTurn(
            question=question[:_MAX_REMEMBERED_LENGTH], answer=answer[:_MAX_REMEMBERED_LENGTH]
        )
        return Memory(
            exchanges=(*self.exchanges, latest)[-MAX_EXCHANGES:],
            note=self.note if note is None else note.model_dump_json(),
        )


def parse_stored(shape: type[_ModelT], text: str | None) -> _ModelT | None:
    """Parse stored JSON as `shape`. Return None if it is missing or invalid."""
    try:
        return shape.model_validate_json(text) if text else None
    except ValidationError:
        return None


class MemoryStore(Protocol):
    """The stored memories of one conversation, keyed by a role's name, `router` or `focus`."""

    def load(self, owner: str) -> str | None: ...

    def save(self, texts: dict[str, str]) -> None:
        """Save all of the texts, or none of them."""


@dataclass
class InMemoryStore:
    """The store for an unnamed conversation, which ends with its process."""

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
    change_feeds: Sequence[Feed[Record]] = ()  # those whose records may be releases

    def check_sources(self, context: Context) -> None:
        """Ask the sources again after an empty service list, so one that is down raises."""
        for source in self.sources.all:
            if source.services(self.scope.with_baseline, context):
                raise SourceError(f"{source.name} was slow to list its services.", "Ask again.")


class ConversationBackend(Protocol):
    """Everything outside the conversation: settings, sources, runbooks and the history."""

    @property
    def settings(self) -> Settings: ...

    @property
    def mask(self) -> Callable[[str], str]: ...

    def clock(self, defaults: Defaults) -> tuple[float, ZoneInfo]:
        """Return the current time and zone. Raises `UsageError` for an unknown zone."""

    def connected(self) -> list[str]:
        """Return the names of the sources, runbook folders and model. Asks no server."""

    def locate(self, question: str, defaults: Defaults, context: Context) -> ResolvedScope:
        """Find the services and window. Raises `UsageError` for no source or a bad time."""

    def investigate(
        self, question: str, defaults: Defaults, context: Context, when: AskedTime | None = None
    ) -> Report:
        """Run an investigation without saving it. `when` overrides a time in the question."""

    def save_report(self, report: Report) -> Report:
        """Save the report in the history, and add similar past incidents to it."""

    def firing(self, context: Context) -> FiringAlerts | None:
        """Return the alerts that are firing, or None if no Alertmanager is configured."""

    def has_runbooks(self) -> bool:
        """Tell whether any runbook folder is configured."""

    def runbook_files(self, context: Context) -> list[str]: ...

    def runbook_sections(self, words: str, limit: int, context: Context) -> list[RunbookSection]:
        """Return the sections that match well, best first."""

    def past_incidents(
        self, words: str, services: Sequence[str], kind: Kind | None, limit: int, context: Context
    ) -> list[PastIncident]:
        """Return this context's best matches, or its latest incidents if nothing is asked for."""

    def past_incident(self, id_: str, context: Context) -> PastIncident | None: ...


@dataclass(frozen=True, slots=True)
class RoleTool:
    name: str
    description: str
    arguments: type[BaseModel]
    run: Callable[[Any], Sequence[str]]  # returns lines; raises `OpsagentError` to refuse


@dataclass(frozen=True)
class RoleModel:
    """One role's access to the model, with only that role's prompt, skills and history."""

    role: str
    memory: Memory
    session: Session
    skills: Skills
    context: Context

    @property
    def max_prompt_tokens(self) -> int:
        """The number of tokens that the `text` passed to `consult` may take."""
        return self.session.max_prompt_tokens // 3

    def consult(
        self, question: str, text: str, shape: type[_ModelT], tools: Sequence[RoleTool] = ()
    ) -> _ModelT | None:
        """Ask the model, with `text` as material. If it fails, note a gap and return None."""
        try:
            answer = self.session.fitting(
                lambda: self._consult(self._first_request(question, text, tools), shape, tools)
            )
        except ModelError as error:
            self.context.gaps.append(Gap.of_model(self.role, error))
            return None
        self.context.gaps.extend(self.session.tool_gaps(self.role) if tools else ())
        return answer

    def _first_request(self, question: str, text: str, tools: Sequence[RoleTool]) -> ChatRequest:
        room = self.session.max_prompt_tokens
        if chosen := self.skills.choose(self.role, question, room // 10):
            self.context.emit(SkillsGiven(self.role, tuple(skill.name for skill in chosen)))
        instructions = load_prompt(self.role, "opsagent.conversation")
        prompt = build_prompt(self.role, instructions, [skill.text for skill in chosen])
        latest = (f"Q: {past.question}\nA: {past.answer}" for past in self.memory.exchanges[::-1])
        earlier = lines_that_fit((one_line(text, 500) for text in latest), room // 6)[::-1]
        lines = [*["Earlier:"] * bool(earlier), *earlier, f"Question: {one_line(question, 600)}"]
        specs = tuple(map(tool_definition, tools))
        # The limit may have shrunk since `text` was made.
        lines += lines_that_fit(
            text.split("\n"), room - estimated_tokens(prompt.text, specs, lines)
        )
        return ChatRequest(prompt, [user_message("\n".join(lines))], specs)

    def _consult(
        self, question: ChatRequest, shape: type[_ModelT], tools: Sequence[RoleTool]
    ) -> _ModelT:
        limits, reply = self.session.limits, None
        calls_left = limits.tool_calls if tools else 0
        for _ in range(limits.rounds):
            spare = self.session.max_prompt_tokens - question.tokens
            if calls_left <= 0 or spare < self.session.max_prompt_tokens // 10:
                break
            if not (reply := self.session.ask(question, self.context)).tool_calls:
                break
            calls = reply.tool_calls[: min(calls_left, _MAX_CALLS_PER_ROUND)]
            calling, reply = replace(reply, tool_calls=calls), None
            question.messages.extend(self._run_tools(calling, tools, spare))
            calls_left -= len(calls)
        return self.session.answer(question, shape, self.context, given=reply, last=True)

    def _run_tools(self, reply: ChatReply, tools: Sequence[RoleTool], tokens: int) -> list[Json]:
        messages = [reply.as_message()]
        tokens_each = (tokens - estimated_tokens(messages)) // (len(reply.tool_calls) + 1)
        for call in reply.tool_calls:
            result = run_tool_call(
                call, partial(_run_tool, call, tools, tokens_each), self.context, OpsagentError
            )
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return messages


def _run_tool(call: ToolCall, tools: Sequence[RoleTool], tokens: int) -> str:
    tool = find_tool(call.name, tools)
    lines = tool.run(validate_arguments(tool, next(json_objects(call.arguments), {})))
    return "\n".join(lines_that_fit(lines, tokens))


class Handoff(BaseModel):
    """A question for another role, which sees nothing else of what was said."""

    to: Role
    question: str = Field(min_length=1, max_length=MAX_HANDOFF_LENGTH)


def _none_if_invalid(value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
    try:
        return parse(value)
    except ValidationError:
        return None


class ModelHandoff(BaseModel):
    """The base class of a model's reply to a role. An invalid hand-off is ignored."""

    handoff: Annotated[Handoff | None, WrapValidator(_none_if_invalid)] = None


# This docstring is sent to the model, as part of a JSON schema.
class WindowChoice(StrEnum):
    """The time that a question is about, if it names none."""

    INCIDENT = "incident"
    PRESENT = "present"


@dataclass(frozen=True, slots=True)
class RouteStep:
    """A role, and the part of the question that it should answer."""

    role: Role
    question: str
    follows_up: bool = False  # "and the payment service?": it completes this role's last question
    waits: bool = False  # it needs the result of the step before it, so it runs afterwards
    # A model's reading of the question. None leaves each to the rules.
    window: WindowChoice | None = None
    use_last_report: bool | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    step: RouteStep
    focus: Focus
    memory: Memory  # this role's own
    backend: ConversationBackend
    context: Context  # its gaps appear in the answer
    role_model: RoleModel | None  # None if no model is configured

    @property
    def question(self) -> str:
        return self.step.question


@dataclass(frozen=True, slots=True)
class RoleReply:
    part: Part
    handoff: Handoff | None = None
    note: BaseModel | None = None  # stored in the role's memory; None keeps the last note
    subject: CurrentSubject | None = None
    defaults: Defaults | None = None  # ignored unless the role is reception
    # Runs after all roles, so a cancelled question saves nothing. Returns the final reply.
    settle: "Callable[[], RoleReply] | None" = None


RoleHandler = Callable[[Turn], RoleReply]
