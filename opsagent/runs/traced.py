"""Makes a trace of a run or a question, where the OTEL_* variables ask for one."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from opsagent.domain.events import Event, Failure, Listener, RunFailed
from opsagent.runs.desk import Runtime
from opsagent.util.concurrency import trace_context, working_for

if TYPE_CHECKING:
    from opsagent.tracing.export import Sender

_ASKING = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


def traced(desk: Runtime, listener: Listener) -> AbstractContextManager[Listener]:
    """The trace is sent from another thread, once the block has ended."""
    if not (_is_asked_for() and _sender().is_ready()):
        return nullcontext(listener)
    return (_within_question if trace_context().question else _new_trace)(desk, listener)


@contextmanager
def _within_question(desk: Runtime, listener: Listener) -> Iterator[Listener]:
    """Its events reach that question's trace already."""
    try:
        yield listener
    except Exception as error:
        listener(RunFailed(Failure.of(error, desk.mask(str(error)))))
        raise


@contextmanager
def _new_trace(desk: Runtime, listener: Listener) -> Iterator[Listener]:
    from opsagent.tracing.spans import RunTrace, SpanTree, surrounding_span

    sender, tree, failure = _sender(), SpanTree(), None

    def tell_both(event: Event) -> None:
        tree(event)
        listener(event)

    try:
        with working_for(tool_call=0):
            yield tell_both
    except BaseException as error:
        failure = Failure.of(error, str(error))
        raise
    finally:
        if root := tree.close(failure):
            sender.send(RunTrace(tree.id, root, surrounding_span(), desk.settings, desk.mask))


def flush_traces() -> None:
    """Waits briefly for those that are unsent. Only an end that skips `atexit` needs it."""
    if _is_asked_for():
        _sender().flush()


def _sender() -> "Sender":
    from opsagent.tracing.export import current_sender

    return current_sender()


def _is_asked_for() -> bool:
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    none = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    return not (disabled or none) and any(os.environ.get(name, "").strip() for name in _ASKING)
