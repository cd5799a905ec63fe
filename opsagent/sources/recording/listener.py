"""Notes how each request to a source ends: with an answer, a failure, or not in time."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from opsagent.domain.events import Context
from opsagent.errors import OpsagentError, OutOfTimeError, SourceError, ToolRefusedError
from opsagent.sources.protocols import Source
from opsagent.sources.recording import translation
from opsagent.sources.recording.format import StoredFailure, StoredGap, StoredRequest
from opsagent.sources.recording.translation import ends
from opsagent.util.units import Span

Found = TypeVar("Found")
Fields = dict[str, Any]


@dataclass
class RecordedCall:
    ask: StoredRequest
    # Put off until the run is over, so that recording takes none of a task's time.
    outcome: Callable[[], Fields]
    gaps: tuple[StoredGap, ...] = ()


class CallRecorder:
    side: str

    def __init__(self, source: Source, exchanges: list[RecordedCall]) -> None:
        self.name, self._services, self._exchanges = source.name, source.services, exchanges

    def services(self, span: Span, context: Context) -> set[str]:
        ask = StoredRequest(source=self.side, what="services", span=ends(span))
        return self.one(ask, lambda: self._services(span, context), sorted_names, context)

    def one(
        self,
        ask: StoredRequest,
        work: Callable[[], Found],
        keep: Callable[[Found], Fields],
        context: Context,
    ) -> Found:
        return self.batch([ask], lambda: [work()], keep, context)[0]

    def batch(
        self,
        asks: list[StoredRequest],
        work: Callable[[], list[Found]],
        keep: Callable[[Found], Fields],
        context: Context,
    ) -> list[Found]:
        # A request that is still out when the run ends has timed out.
        exchanges = [RecordedCall(ask, lambda: self._timeout(context)) for ask in asks]
        self._exchanges += exchanges
        earlier = len(context.gaps)
        try:
            found = work()
            context.deadline.check()  # nobody heard an answer that came too late
        except Exception as error:
            if context.deadline.remaining and not isinstance(error, OutOfTimeError):
                failure = _failure(error, context)
                for exchange in exchanges:
                    exchange.outcome = lambda: {"failure": failure}
            raise
        finally:
            for exchange in exchanges:
                exchange.gaps = translation.stored_gaps(context.gaps[earlier:])
        for exchange, one in zip(exchanges, found, strict=True):
            exchange.outcome = partial(keep, copy(one))
        return found

    def _timeout(self, context: Context) -> Fields:
        awaited, seconds = context.mask(context.last_source), context.deadline.seconds
        return {
            "failure": StoredFailure(kind="timeout", text=awaited or self.name, seconds=seconds)
        }


def _failure(error: Exception, context: Context) -> StoredFailure:
    if isinstance(error, SourceError):
        return StoredFailure(kind="source", text=context.mask(str(error)))
    if isinstance(error, ToolRefusedError):
        return StoredFailure(kind="refused", text=context.mask(str(error)))
    text = str(error) if isinstance(error, OpsagentError) else f"{type(error).__name__}: {error}"
    return StoredFailure(kind="other", text=context.mask(text))


def sorted_names(names: set[str]) -> Fields:
    return {"names": sorted(names)}
