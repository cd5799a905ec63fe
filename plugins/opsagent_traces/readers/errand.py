"""The requests of one read: side by side, each failing alone, in bounded time and volume."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from opsagent.plugin import Context, SourceError, attempt, counted, side_by_side
from opsagent_traces.readers.assembly import MAX_SPANS_A_READ
from opsagent_traces.readers.raw import SpanBatch

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_WIDTH = 8  # the server's max_in_flight may allow fewer
_SHARE_FOR_ONE = 0.4  # of the time left, so that a request that hangs leaves time for the others
_SHARE_HELD_BACK = 0.4  # of the time at the start, for the next read and the analysis
_FAILURES_TO_GIVE_UP = 8  # with no answer between them
_MAX_RECEIVED = 2 * MAX_SPANS_A_READ


class FetchSession:
    """A count that is lost between threads changes only a message, so there is no lock."""

    def __init__(self, source: str, context: Context) -> None:
        self.context, self._source = context, source
        self._held_back = _SHARE_HELD_BACK * context.deadline.remaining
        self._failures: list[SourceError] = []
        self._problems: list[str] = []
        self._answered = self._failed_in_a_row = self._received = 0
        self._stopped = ""

    def each(
        self, ask: Callable[[Item, Context], Answer], items: Sequence[Item]
    ) -> list[tuple[Item, Answer]]:
        """Those that were answered."""
        answers = side_by_side(lambda item: self._one(ask, item), items, _WIDTH)
        return [(item, got) for item, got in zip(items, answers, strict=True) if got is not None]

    def receive(self, batch: SpanBatch) -> None:
        self._received += len(batch.spans) + len(batch.problems)
        self._problems += batch.problems

    def finish(self) -> None:
        """Says what was lost. Raises where nothing was answered."""
        note = self.context.note_gap
        if self._failures and not self._answered:
            raise self._failures[0]
        if self._failures:
            failed = len(self._failures)
            of_all = f"{failed:,} of {counted(failed + self._answered, 'request')}"
            note(f"{of_all} for traces failed: {self._failures[0]}", partial=True)
        if self._stopped:
            why = f"Fewer traces were sampled from {self._source}, as {self._stopped}."
            note(why, partial=self._received <= _MAX_RECEIVED)
        if self._problems:
            spans = counted(len(self._problems), "unreadable span")
            note(f"Skipped {spans} from {self._source} ({self._problems[0]}).")

    def _one(self, ask: Callable[[Item, Context], Answer], item: Item) -> Answer | None:
        def work(context: Context) -> Answer | SourceError:
            try:
                return ask(item, context)
            except SourceError as error:
                return error

        if why := self._why_stop():
            self._stopped = why
            return None
        # With gaps of its own, since `finish` gives one for all failures.
        with replace(self.context, gaps=[]).sooner(_SHARE_FOR_ONE) as own:
            answer = attempt("read traces", work, own)
        if answer is None or isinstance(answer, SourceError):
            late = SourceError(f"{self._source} took too long.", "Raise --timeout.")
            self._failures.append(answer or late)
            self._failed_in_a_row += 1
            return None
        self._answered, self._failed_in_a_row = self._answered + 1, 0
        return answer

    def _why_stop(self) -> str:
        self.context.deadline.check()
        if self._failed_in_a_row >= _FAILURES_TO_GIVE_UP:
            return "it kept failing"
        if self.context.deadline.remaining < self._held_back:
            return "time ran short; raise --timeout"
        return "they are large" if self._received > _MAX_RECEIVED else ""
