"""Routes a question, runs its roles, and remembers the answer."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from opsagent.conversation.router import route
from opsagent.conversation.state import (
    ConversationBackend,
    Focus,
    Memory,
    MemoryStore,
    Play,
    RoleReply,
    RouteStep,
    Turn,
    read,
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
from opsagent.supervisor.supervisor import usage_of
from opsagent.util.concurrency import Deadline, ends_in_time, start, working_for
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration

if TYPE_CHECKING:
    from opsagent.conversation.state import RoleModel

ROUTER, _FOCUS = "router", "focus"
_MAX_QUESTION_CHARACTERS = 4000
# An investigation plans, sweeps, looks further back and sums up, each within --timeout.
_TIMEOUTS = {Role.INVESTIGATOR: 6}

# Plays the legs side by side, and gives their replies in the same order.
PlayAll = Callable[[Sequence[RouteStep], Focus], list[RoleReply]]


@dataclass
class Dispatcher:
    """Serves one question."""

    play: PlayAll
    most_hops: int
    focus: Focus
    replies: list[RoleReply] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    def forward(self, legs: Sequence[RouteStep]) -> None:
        """What the person asked for goes before what a role hands on."""
        waiting, handed = list(legs), list[RouteStep]()
        while waiting or handed:
            stop = next((n for n, leg in enumerate(waiting) if n and leg.waits), len(waiting))
            if waiting:
                due, waiting = waiting[:stop], waiting[stop:]
            else:
                due, handed = handed, []
            stage = 1 + max((reply.part.stage for reply in self.replies), default=0)
            for reply in self.play(self._admitted(due), self.focus):
                self._take(_in_stage(reply, stage))
                if reply.handoff and reply.part.outcome is not Outcome.NOT_COVERED:
                    handed.append(RouteStep(reply.handoff.to, reply.handoff.question))

    def settle(self) -> None:
        """Once every role has answered."""
        for place, reply in enumerate(self.replies):
            if reply.settle:
                self.replies[place] = settled = _in_stage(reply.settle(), reply.part.stage)
                for name in ("subject", "trouble"):
                    if settled.subject and getattr(self.focus, name) == reply.subject:
                        self.focus = self.focus.model_copy(update={name: settled.subject})

    def _admitted(self, legs: Sequence[RouteStep]) -> list[RouteStep]:
        admitted: list[RouteStep] = []
        for leg in legs:
            run = [*(reply.part.role for reply in self.replies), *(one.role for one in admitted)]
            if leg.role in run:
                self._leave(leg, f"{leg.role} has had its turn")
            elif len(run) >= self.most_hops:
                self._leave(leg, f"a question gets at most {counted(self.most_hops, 'hop')}")
            else:
                admitted.append(leg)
        return admitted

    def _leave(self, leg: RouteStep, why: str) -> None:
        text = f'Left "{one_line(leg.question, 80)}" unanswered: {why}. Ask it on its own.'
        self.gaps.append(Gap(text=text))

    def _take(self, reply: RoleReply) -> None:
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


# Makes the voice of a role, on one question's budget of model calls.
Voices = Callable[[str, Memory, Context], "RoleModel"]


def _own_play(role: Role) -> Play:
    play: Play = import_module(f"opsagent.conversation.{role}").play
    return play


@dataclass
class Conversation:
    bench: ConversationBackend
    shelves: MemoryStore
    engage: Callable[[], Voices] | None = None  # where a model is named
    plays: Mapping[Role, Play] = field(default_factory=dict)  # in place of the roles' own
    # Surrounds each question, and may listen in.
    watch: Callable[[Listener], AbstractContextManager[Listener]] = nullcontext

    def focus(self) -> Focus:
        return read(Focus, self.shelves.load(_FOCUS)) or Focus()

    def questions(self) -> list[str]:
        """The last few, oldest first."""
        memory = read(Memory, self.shelves.load(Role.HUMAN.value)) or Memory()
        return [exchange.question for exchange in memory.exchanges]

    def forget(self) -> None:
        memories = {str(owner): Memory().model_dump_json() for owner in (*Role, ROUTER)}
        self.shelves.save(memories | {_FOCUS: Focus().model_dump_json()})

    def ask(self, question: str, listener: Listener = lambda event: None) -> Answer:
        """An interrupted question leaves no trace in any memory, and no work running."""
        if not (question := self.bench.mask(question).strip()):
            raise UsageError("The question is empty.", 'Ask one, such as "is checkout ok?".')
        if len(question) > _MAX_QUESTION_CHARACTERS:
            raise UsageError(
                f"The question has over {_MAX_QUESTION_CHARACTERS:,} characters.",
                "Shorten it. For a log file, give --from.",
            )
        trace_id = secrets.token_hex(16)
        with self.watch(listener) as watched, working_for(question=trace_id):
            asking = _ActiveQuestion(self, watched, self.engage() if self.engage else None)
            try:
                return asking.answer(question, trace_id)
            finally:
                asking.listener = lambda event: None  # what is cut short has nothing more to tell
                for context in asking.contexts:
                    context.deadline.cancel()


@dataclass
class _ActiveQuestion:
    conversation: Conversation
    listener: Listener
    voices: Voices | None
    contexts: list[Context] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    unsourced: list[NoSourceError] = field(default_factory=list)  # one for each role
    endings: dict[Role, RoleEnded] = field(default_factory=dict)

    def answer(self, question: str, trace_id: str) -> Answer:
        bench, started = self.conversation.bench, time.monotonic()
        self._emit(QuestionAsked(trace_id, question))
        focus = self.conversation.focus()
        legs, note = route(self._turn(ROUTER, RouteStep(Role.RECEPTION, question), focus, 1))
        board = Dispatcher(self._play_all, bench.settings.hops, focus)
        board.forward(legs)
        board.settle()
        parts = [reply.part for reply in board.replies]
        if self.unsourced and len(self.unsourced) == sum(bool(part.text) for part in parts):
            raise self.unsourced[0]
        text = "\n\n".join(part.text for part in parts if part.text)
        text = text or "No role could answer that. Try other words, or ask for a person."
        routed = " ".join(p.role + "?" * (p.outcome is Outcome.ASKED_BACK) for p in parts)
        memories = {
            ROUTER: self._memory(ROUTER).after(question, routed, note),
            # A person who takes over needs the whole story. No model sees this memory.
            Role.HUMAN: self._memory(Role.HUMAN).after(question, text, None),
        }
        for reply in (one for one in board.replies if one.part.role is not Role.HUMAN):
            part = reply.part
            memories[part.role] = self._memory(part.role).after(
                part.question, part.text, reply.note
            )
        kept = {str(owner): memory.model_dump_json() for owner, memory in memories.items()}
        self.conversation.shelves.save(kept | {_FOCUS: board.focus.model_dump_json()})
        gaps = [*(gap for context in self.contexts for gap in context.gaps), *board.gaps]
        skills = {name for e in self.events if isinstance(e, SkillsGiven) for name in e.skills}
        failed = any(p.outcome is Outcome.FAILED or (p.report and p.report.degraded) for p in parts)
        return Answer(
            trace_id=trace_id,
            question=question,
            answer=text,
            route=tuple(part.role for part in parts),
            hops=len(parts),
            skills=tuple(sorted(skills)),
            citations=tuple(dict.fromkeys(one for part in parts for one in part.citations)),
            parts=tuple(parts),
            timezone=bench.clock(board.focus.defaults)[1].key,
            degraded=failed or any(gap.degrades for gap in gaps),
            gaps=tuple(dict.fromkeys(gaps)),
            usage=usage_of(self.events[:], time.monotonic() - started),
        )

    def _memory(self, owner: str) -> Memory:
        return read(Memory, self.conversation.shelves.load(str(owner))) or Memory()

    def _emit(self, event: Event) -> None:
        self.events.append(event)
        self.listener(event)

    def _turn(self, owner: str, leg: RouteStep, focus: Focus, timeouts: int) -> Turn:
        bench, memory = self.conversation.bench, self._memory(owner)
        deadline = Deadline(bench.settings.timeout * timeouts)
        self.contexts.append(context := Context(str(owner), deadline, self._emit, bench.mask))
        voice = self.voices(owner, memory, context) if self.voices and owner != Role.HUMAN else None
        leg = replace(leg, question=bench.mask(leg.question))  # a model may have written it
        return Turn(leg, focus, memory, bench, context, voice)

    def _play_all(self, legs: Sequence[RouteStep], focus: Focus) -> list[RoleReply]:
        turns = [self._turn(leg.role, leg, focus, _TIMEOUTS.get(leg.role, 2)) for leg in legs]
        futures = [start(partial(self._play, turn), turn.leg.role) for turn in turns]
        replies = []
        for turn, future in zip(turns, futures, strict=True):
            ended = ends_in_time(future, turn.context.deadline)
            replies.append(future.result() if ended else self._fail(turn, OutOfTimeError("")))
        return replies

    def _play(self, turn: Turn) -> RoleReply:
        role = turn.leg.role
        self._emit(RoleStarted(role, turn.question))
        try:
            reply = (self.conversation.plays.get(role) or _own_play(role))(turn)
        except OpsagentError as error:
            self.unsourced += [error] if isinstance(error, NoSourceError) else []
            return self._fail(turn, error)
        self._end(reply.part, role)
        return reply

    def _fail(self, turn: Turn, error: OpsagentError) -> RoleReply:
        part = _failed(turn, error)
        failure = Failure.of(error, part.text) if part.outcome is Outcome.FAILED else None
        self._end(part, turn.leg.role, failure)
        turn.context.deadline.cancel()
        return RoleReply(part)

    def _end(self, part: Part, role: Role, failure: Failure | None = None) -> None:
        """A role that is given up on ends then, whatever its thread comes to later."""
        ending = RoleEnded(role, part.outcome, failure=failure)
        if self.endings.setdefault(role, ending) is ending:
            self._emit(ending)


def _failed(turn: Turn, error: OpsagentError) -> Part:
    context = turn.context
    text = one_line(context.mask(str(error)), 600)
    if isinstance(error, OutOfTimeError):
        awaited = context.last_source or "It"
        text = f"{awaited} gave no answer within {duration(context.deadline.seconds)}. "
        text += "Raise --timeout, or ask about a shorter window."
    can_reword = isinstance(error, UsageError) and not isinstance(error, NoSourceError)
    outcome = Outcome.ASKED_BACK if can_reword else Outcome.FAILED
    return Part(role=turn.leg.role, question=turn.question, outcome=outcome, text=text)
