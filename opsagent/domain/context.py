"""What travels with every request that a task makes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from opsagent.domain.events import Failure, Listener, Queried, QueryBegun
from opsagent.domain.evidence import Gap
from opsagent.domain.signals import Signal
from opsagent.util.concurrency import Deadline, trace_context


@dataclass(slots=True)
class Context:
    task_id: str
    deadline: Deadline
    emit: Listener = lambda event: None
    mask: Callable[[str], str] = str  # gaps and queries quote sources, so they pass through it
    gaps: list[Gap] = field(default_factory=list)
    last_source: str = ""  # whom a timeout was waiting for
    optional: bool = False  # the report is whole without this work, so its gaps degrade nothing

    @contextmanager
    def querying(self, source: str, query: str) -> Iterator[dict[str, int]]:
        """The block notes the size of the answer in what it is given; the data is not logged."""
        self.deadline.check()
        self.last_source = source
        size: dict[str, int] = {}
        source, query = self.mask(source), self.mask(query)
        self.emit(begun := QueryBegun(self.task_id, source, query, trace_context().tool_call))
        started, failure = self.deadline.elapsed, None
        try:
            yield size
        except BaseException as error:
            failure = Failure.of(error, self.mask(str(error)))
            raise
        finally:
            seconds = round(self.deadline.elapsed - started, 3)
            said = failure.text if failure else None
            self.emit(
                Queried(
                    self.task_id,
                    query,
                    size,
                    said,
                    seconds,
                    source,
                    step=begun.step,
                    failure=failure,
                )
            )

    @contextmanager
    def sooner(self, share: float) -> Iterator["Context"]:
        """For a step that must leave time for what follows. Its gaps are this context's."""
        own = replace(self, deadline=Deadline(self.deadline.remaining * share))
        timer = threading.Timer(own.deadline.seconds, own.deadline.cancel)
        timer.daemon = True
        timer.start()
        try:
            with self.deadline.aborting(own.deadline.cancel):
                yield own
        finally:
            timer.cancel()
            own.deadline.cancel()
            self.last_source = own.last_source

    def note_gap(
        self, text: str, *, partial: bool = False, blind: bool = False, signal: Signal | None = None
    ) -> None:
        partial = partial and not self.optional
        self.gaps.append(Gap(text=self.mask(text), partial=partial, blind=blind, signal=signal))
