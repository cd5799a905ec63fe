"""The supervisor of a conversation. It forwards and it stops; it never answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from opsagent.conversation.focus import Focus
from opsagent.conversation.turn import RoleReply, RouteStep
from opsagent.domain.answer import Outcome, Role
from opsagent.domain.evidence import Gap
from opsagent.util.text import one_line
from opsagent.util.units import counted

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
