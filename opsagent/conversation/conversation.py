"""Routes a question, runs its roles, and remembers the answer."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module

from opsagent.conversation.router import route
from opsagent.conversation.state import (
    ConversationBackend,
    Focus,
    Memory,
    MemoryStore,
    RoleHandler,
    RoleModel,
    RoleReply,
    RouteStep,
    Turn,
    parse_stored,
)
from opsagent.domain.answer import Answer, Outcome, Part, Role
from opsagent.domain.events import (
    Context,
    Event,
    Failure,
    Listener,
    QuestionAsked,
    RoleEnded,
    RoleStarted,
    SkillsGiven,
)
from opsagent.domain.evidence import Gap
from opsagent.errors import NoSourceError, OpsagentError, OutOfTimeError, UsageError
from opsagent.supervisor.tracker import usage_of
from opsagent.util.concurrency import Deadline, start_thread, use_trace_context, wait_until_done
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration

_ROUTER, _FOCUS = "router", "focus"
_MAX_QUESTION_LENGTH = 4000
# A role's deadline in multiples of --timeout. Each stage of an investigation may take one.
_TIMEOUT_FACTORS = {Role.INVESTIGATOR: 6}

# Runs the steps side by side, and returns their replies in the same order.
_RunSteps = Callable[[Sequence[RouteStep], Focus], list[RoleReply]]

# Makes a role's model session. All roles share one question's budget of model calls.
RoleModelFactory = Callable[[str, Memory, Context], RoleModel]


@dataclass
class Conversation:
    """Answers a series of questions, and remembers them in a memory store."""

    backend: ConversationBackend
    memory_store: MemoryStore
    start_models: Callable[[], RoleModelFactory] | None = None  # None if no model is configured
    overrides: Mapping[Role, RoleHandler] = field(
        default_factory=dict
    )  # replace the built-in roles
    # Wraps the listener of each question, for tracing.
    watch: Callable[[Listener], AbstractContextManager[Listener]] = nullcontext

    def focus(self) -> Focus:
        return parse_stored(Focus, self.memory_store.load(_FOCUS)) or Focus()

    def questions(self) -> list[str]:
        """Return the most recent questions, oldest first."""
        memory = parse_stored(Memory, self.memory_store.load(Role.HUMAN.value)) or Memory()
        return [exchange.question for exchange in memory.exchanges]

    def forget(self) -> None:
        memories = {str(owner): Memory().model_dump_json() for owner in (*Role, _ROUTER)}
        self.memory_store.save(memories | {_FOCUS: Focus().model_dump_json()})

    def ask(self, question: str, listener: Listener = lambda event: None) -> Answer:
        """Answer a question. If it is interrupted, nothing is remembered and all work stops."""
        if not (question := self.backend.mask(question).strip()):
            raise UsageError("The question is empty.", 'Ask one, such as "is checkout ok?".')
        if len(question) > _MAX_QUESTION_LENGTH:
            raise UsageError(
                f"The question has over {_MAX_QUESTION_LENGTH:,} characters.",
                "Shorten it. For a log file, give --from.",
            )
        trace_id = secrets.token_hex(16)
        with self.watch(listener) as watched, use_trace_context(question=trace_id):
            active = _ActiveQuestion(
                self, watched, self.start_models() if self.start_models else None
            )
            try:
                return active.answer(question, trace_id)
            finally:
                active.listener = lambda event: None  # ignore events from cancelled work
                for context in active.contexts:
                    context.deadline.cancel()


@dataclass
class _ActiveQuestion:
    conversation: Conversation
    listener: Listener
    role_models: RoleModelFactory | None
    contexts: list[Context] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    no_source_errors: list[NoSourceError] = field(default_factory=list)  # at most one per role
    endings: dict[Role, RoleEnded] = field(default_factory=dict)

    def answer(self, question: str, trace_id: str) -> Answer:
        backend, started = self.conversation.backend, time.monotonic()
        self._emit(QuestionAsked(trace_id, question))
        focus = self.conversation.focus()
        steps, note = route(self._turn(_ROUTER, RouteStep(Role.RECEPTION, question), focus, 1))
        dispatcher = _Dispatcher(self._run_steps, backend.settings.hops, focus)
        dispatcher.forward(steps)
        dispatcher.settle()
        parts = [reply.part for reply in dispatcher.replies]
        if self.no_source_errors and len(self.no_source_errors) == sum(
            bool(part.text) for part in parts
        ):
            raise self.no_source_errors[0]
        text = "\n\n".join(part.text for part in parts if part.text)
        text = text or "No role could answer that. Try other words, or ask for a person."
        routed = " ".join(p.role + "?" * (p.outcome is Outcome.ASKED_BACK) for p in parts)
        memories = {
            _ROUTER: self._memory(_ROUTER).with_turn(question, routed, note),
            # A person who takes over needs the whole story. No model sees this memory.
            Role.HUMAN: self._memory(Role.HUMAN).with_turn(question, text, None),
        }
        for reply in (reply for reply in dispatcher.replies if reply.part.role is not Role.HUMAN):
            part = reply.part
            memories[part.role] = self._memory(part.role).with_turn(
                part.question, part.text, reply.note
            )
        texts = {str(owner): memory.model_dump_json() for owner, memory in memories.items()}
        self.conversation.memory_store.save(texts | {_FOCUS: dispatcher.focus.model_dump_json()})
        gaps = [*(gap for context in self.contexts for gap in context.gaps), *dispatcher.gaps]
        skills = {
            name for event in self.events if isinstance(event, SkillsGiven) for name in event.skills
        }
        failed = any(p.outcome is Outcome.FAILED or (p.report and p.report.degraded) for p in parts)
        return Answer(
            trace_id=trace_id,
            question=question,
            answer=text,
            route=tuple(part.role for part in parts),
            hops=len(parts),
            skills=tuple(sorted(skills)),
            citations=tuple(
                dict.fromkeys(citation for part in parts for citation in part.citations)
            ),
            parts=tuple(parts),
            timezone=backend.clock(dispatcher.focus.defaults)[1].key,
            degraded=failed or any(gap.degrades for gap in gaps),
            gaps=tuple(dict.fromkeys(gaps)),
            usage=usage_of(self.events[:], time.monotonic() - started),
        )

    def _memory(self, owner: str) -> Memory:
        return parse_stored(Memory, self.conversation.memory_store.load(str(owner))) or Memory()

    def _emit(self, event: Event) -> None:
        self.events.append(event)
        self.listener(event)

    def _turn(self, owner: str, step: RouteStep, focus: Focus, timeouts: int) -> Turn:
        backend, memory = self.conversation.backend, self._memory(owner)
        deadline = Deadline(backend.settings.timeout * timeouts)
        self.contexts.append(context := Context(str(owner), deadline, self._emit, backend.mask))
        role_model = (
            self.role_models(owner, memory, context)
            if self.role_models and owner != Role.HUMAN
            else None
        )
        return Turn(step, focus, memory, backend, context, role_model)

    def _run_steps(self, steps: Sequence[RouteStep], focus: Focus) -> list[RoleReply]:
        turns = [
            self._turn(step.role, step, focus, _TIMEOUT_FACTORS.get(step.role, 2)) for step in steps
        ]
        futures = [start_thread(partial(self._run_role, turn), turn.step.role) for turn in turns]
        replies = []
        for turn, future in zip(turns, futures, strict=True):
            ended = wait_until_done(future, turn.context.deadline)
            replies.append(future.result() if ended else self._fail(turn, OutOfTimeError("")))
        return replies

    def _run_role(self, turn: Turn) -> RoleReply:
        role = turn.step.role
        self._emit(RoleStarted(role, turn.question))
        try:
            reply = (self.conversation.overrides.get(role) or _built_in_role(role))(turn)
        except OpsagentError as error:
            self.no_source_errors += [error] if isinstance(error, NoSourceError) else []
            return self._fail(turn, error)
        self._end(reply.part, role)
        return reply

    def _fail(self, turn: Turn, error: OpsagentError) -> RoleReply:
        part = _error_part(turn, error)
        failure = Failure.of(error, part.text) if part.outcome is Outcome.FAILED else None
        self._end(part, turn.step.role, failure)
        turn.context.deadline.cancel()
        return RoleReply(part)

    def _end(self, part: Part, role: Role, failure: Failure | None = None) -> None:
        """Emit a role's end once, even if its thread finishes after the role timed out."""
        ending = RoleEnded(role, part.outcome, failure=failure)
        if self.endings.setdefault(role, ending) is ending:
            self._emit(ending)


@dataclass
class _Dispatcher:
    """Runs the steps of one question and their hand-offs, up to the limit on hops."""

    run_steps: _RunSteps
    max_hops: int
    focus: Focus
    replies: list[RoleReply] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    def forward(self, steps: Sequence[RouteStep]) -> None:
        """Run the user's steps first, and then the steps that roles hand off."""
        waiting, handoffs = list(steps), list[RouteStep]()
        while waiting or handoffs:
            stop = next((n for n, step in enumerate(waiting) if n and step.waits), len(waiting))
            if waiting:
                due, waiting = waiting[:stop], waiting[stop:]
            else:
                due, handoffs = handoffs, []
            stage = 1 + max((reply.part.stage for reply in self.replies), default=0)
            for reply in self.run_steps(self._admit(due), self.focus):
                self._record(_in_stage(reply, stage))
                if reply.handoff and reply.part.outcome is not Outcome.NOT_COVERED:
                    handoffs.append(RouteStep(reply.handoff.to, reply.handoff.question))

    def settle(self) -> None:
        """Let each reply save its result. Call this once every role has answered."""
        for index, reply in enumerate(self.replies):
            if reply.settle:
                self.replies[index] = settled = _in_stage(reply.settle(), reply.part.stage)
                for name in ("subject", "trouble"):
                    if settled.subject and getattr(self.focus, name) == reply.subject:
                        self.focus = self.focus.model_copy(update={name: settled.subject})

    def _admit(self, steps: Sequence[RouteStep]) -> list[RouteStep]:
        admitted: list[RouteStep] = []
        for step in steps:
            roles = [
                *(reply.part.role for reply in self.replies),
                *(other.role for other in admitted),
            ]
            if step.role in roles:
                self._skip(step, f"{step.role} has already run for this question")
            elif len(roles) >= self.max_hops:
                self._skip(step, f"a question gets at most {counted(self.max_hops, 'hop')}")
            else:
                admitted.append(step)
        return admitted

    def _skip(self, step: RouteStep, reason: str) -> None:
        text = f'Left "{one_line(step.question, 80)}" unanswered: {reason}. Ask it on its own.'
        self.gaps.append(Gap(text=text))

    def _record(self, reply: RoleReply) -> None:
        self.replies.append(reply)
        defaults = reply.defaults if reply.part.role is Role.RECEPTION else None
        trouble = None if reply.part.role is Role.QUERY else reply.subject
        self.focus = Focus(
            defaults=defaults or self.focus.defaults,
            subject=reply.subject or self.focus.subject,
            trouble=trouble or self.focus.trouble,
        )


def _in_stage(reply: RoleReply, stage: int) -> RoleReply:
    return replace(reply, part=reply.part.model_copy(update={"stage": stage}))


def _built_in_role(role: Role) -> RoleHandler:
    play: RoleHandler = import_module(f"opsagent.conversation.{role}").respond
    return play


def _error_part(turn: Turn, error: OpsagentError) -> Part:
    context = turn.context
    text = one_line(context.error_text(error), 600)
    if isinstance(error, OutOfTimeError):
        source = context.last_source or "It"
        text = f"{source} gave no answer within {duration(context.deadline.seconds)}. "
        text += "Raise --timeout, or ask about a shorter window."
    can_reword = isinstance(error, UsageError) and not isinstance(error, NoSourceError)
    outcome = Outcome.ASKED_BACK if can_reword else Outcome.FAILED
    return Part(role=turn.step.role, question=turn.question, outcome=outcome, text=text)
