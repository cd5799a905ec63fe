"""Traces a run with OpenTelemetry, if the OTEL_* variables ask for that.

The SDK is heavy, so `opsagent.tracing` is imported only then.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from opsagent.app.runtime import Runtime
from opsagent.domain.events import Event, Failure, Listener, RunFailed
from opsagent.util.concurrency import trace_context, use_trace_context

if TYPE_CHECKING:
    from opsagent.tracing.export import Sender

_ENABLING_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


def traced(runtime: Runtime, listener: Listener) -> AbstractContextManager[Listener]:
    """Give a listener that also builds a trace, which another thread sends when the block ends."""
    if not (_is_enabled() and _sender().is_ready()):
        return nullcontext(listener)
    return (_within_question if trace_context().question else _new_trace)(runtime, listener)


def flush_traces() -> None:
    """Wait briefly for unsent traces. Only an exit that skips `atexit` needs this."""
    if _is_enabled():
        _sender().flush()


@contextmanager
def _within_question(runtime: Runtime, listener: Listener) -> Iterator[Listener]:
    """Report only a failure, as the other events already reach the trace of the question."""
    try:
        yield listener
    except Exception as error:
        listener(RunFailed(Failure.of(error, runtime.mask(str(error)))))
        raise


@contextmanager
def _new_trace(runtime: Runtime, listener: Listener) -> Iterator[Listener]:
    from opsagent.tracing.spans import RunTrace, SpanTree, surrounding_span

    sender, tree, failure = _sender(), SpanTree(), None

    def tell_both(event: Event) -> None:
        tree(event)
        listener(event)

    try:
        with use_trace_context(tool_call=0):
            yield tell_both
    except BaseException as error:
        failure = Failure.of(error, str(error))
        raise
    finally:
        if root := tree.close(failure):
            sender.send(RunTrace(tree.id, root, surrounding_span(), runtime.settings, runtime.mask))


def _sender() -> "Sender":
    from opsagent.tracing.export import current_sender

    return current_sender()


def _is_enabled() -> bool:
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    no_exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    enabled = any(os.environ.get(name, "").strip() for name in _ENABLING_VARIABLES)
    return enabled and not (disabled or no_exporter)
