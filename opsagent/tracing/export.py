"""Sends finished traces from a background thread, so that no run waits for a collector."""

import atexit
import logging
import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from opsagent.errors import UsageError, install_command, is_installed
from opsagent.masking import Masker
from opsagent.tracing.config import Collector, read_export_config
from opsagent.tracing.spans import RunTrace
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.tracing.sdk import Pipeline

_OTEL_LOGGER = logging.getLogger("opentelemetry")
# The library's messages are long. These pick out the reason for a failure.
_FAILURE_REASONS = (
    re.compile(r"Connection (refused|aborted)|CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER"),
    re.compile(r"(?<=code: )[45]\d\d, reason:[A-Za-z ]{0,40}|(?<=StatusCode\.)[A-Z_]+"),
    re.compile(r"Failed to resolve|(?<=Transient error )[A-Za-z ]{1,40}(?= encountered)"),
    re.compile(r"timed out|(?<=due to )timeout"),
)

_MAX_FLUSH_SECONDS = 1.5  # how long the process waits for a collector at exit
_LINGER_SECONDS = 0.5  # gathers a batch, and lets the report print before any warning
_MAX_WAITING_TRACES = 200  # reached only while a collector hangs
_NOT_SENT = "Traces are not sent"

_log = logging.getLogger("opsagent.tracing")
_senders: dict[object, "Sender"] = {}

# The first finalizer registers the exit hook for all finalizers. If urllib3 made the first one
# while a trace is sent at exit, the hook would run too late and print a traceback.
weakref.finalize(_log, lambda: None)


def current_sender() -> "Sender":
    """Return the sender for this process and its OTEL_* variables, which a host may change."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    key = (os.getpid(), frozenset(variables.items()))
    return _senders.get(key) or _senders.setdefault(key, Sender(variables))


class Sender:
    """Queues traces, and exports them from a thread that runs only while there is work."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.process, self._variables = os.getpid(), variables
        self._lock = threading.Lock()
        self._waiting: list[RunTrace] = []
        self._thread: threading.Thread | None = None  # while there is work
        self._flushing, self._loaded = threading.Event(), False
        self._pipeline: Pipeline | None = None
        self._collector: Collector | None = None
        self._warnings: list[str] = []
        self._failing = False

    def is_ready(self) -> bool:
        """Tell whether traces can be sent. First call it before exit, as it loads the SDK."""
        with self._lock:
            if not self._loaded:
                with capture_warnings(self._warnings):
                    self._load()
                self._loaded = True
        return self._pipeline is not None

    def send(self, trace: RunTrace) -> None:
        with self._lock:
            self._waiting = [*self._waiting[1 - _MAX_WAITING_TRACES :], trace]
            if not self._thread:
                self._flushing.clear()
                thread = threading.Thread(target=self._work, name="opsagent-traces", daemon=True)
                with suppress(RuntimeError):  # no thread can start while Python exits
                    thread.start()
                    self._thread = thread

    def flush(self) -> bool:
        """Wait briefly for queued traces, and return whether nothing is left to wait for."""
        with self._lock:
            if not (thread := self._thread):
                return True
            self._flushing.set()
        thread.join(_MAX_FLUSH_SECONDS)
        if stuck := thread.is_alive():
            self._report_failure()
        return not stuck

    def abort(self) -> None:
        """Stop a gRPC export, which must not be in the middle of a call when Python exits."""
        if self._pipeline and self._collector and self._collector.grpc and (thread := self._thread):
            self._pipeline.abort()
            thread.join(0.2)

    def _work(self) -> None:
        self._flushing.wait(_LINGER_SECONDS)
        with capture_warnings(self._warnings):
            while traces := self._take_waiting():
                self._deliver(traces)

    def _take_waiting(self) -> list[RunTrace]:
        with self._lock:
            traces, self._waiting = self._waiting, []
            if not traces:
                self._thread = None
            return traces

    def _load(self) -> None:
        try:
            if not is_installed("otel"):
                command = install_command("otel")
                raise UsageError("the otel extra is not installed.", f"Run: {command}")
            export = read_export_config(self._variables, self._warnings.append)
            self._collector = export.collector
            from opsagent.tracing.sdk import Pipeline

            self._pipeline = Pipeline(export)
            if self._warnings:
                _log.warning("Tracing: %s", self._masked(self._warnings[0]))
        except UsageError as error:
            _log.warning("%s: %s", _NOT_SENT, error)
        except Exception as error:  # noqa: BLE001 - the SDK raises all sorts for a bad variable
            _log.warning("%s: %s", _NOT_SENT, self._masked(str(error)))

    def _deliver(self, traces: Sequence[RunTrace]) -> None:
        pipeline = self._pipeline
        assert pipeline
        try:
            spans = [span for trace in traces for span in pipeline.spans_of(trace)]
            self._warnings.clear()
            if not pipeline.export(spans):
                self._report_failure()
            elif spans:
                self._failing = False
        except Exception as error:  # noqa: BLE001 - a failed trace must not print a traceback
            self._warnings[:] = [f"{type(error).__name__}: {error}"]
            self._report_failure()

    def _report_failure(self) -> None:
        """Log one warning, and no more until a trace has been sent again."""
        with self._lock:
            was_failing, self._failing = self._failing, True
        if not was_failing:
            logged = " ".join(self._warnings)
            reason = _failure_reason(logged) or self._masked(logged) or "no answer in time"
            where = f" to {self._collector.address}" if self._collector else ""
            _log.warning("%s%s (%s). Check the collector and OTEL_*.", _NOT_SENT, where, reason)

    def _masked(self, text: str) -> str:
        return one_line(Masker((), self._collector.secrets if self._collector else ())(text), 120)


@atexit.register
def _flush_at_exit() -> None:
    with suppress(KeyboardInterrupt):
        for sender in [sender for sender in _senders.values() if sender.process == os.getpid()]:
            if not sender.flush():
                sender.abort()


class _LogCapture(logging.Handler):
    def __init__(self, warnings: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._warnings, self._thread = warnings, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if threading.get_ident() == self._thread:
            self._warnings.append(record.getMessage())
        elif logging.lastResort and _OTEL_LOGGER.handlers == [self] and not logging.root.handlers:
            logging.lastResort.handle(record)  # a host program's record must not be hidden


@contextmanager
def capture_warnings(warnings: list[str]) -> Iterator[None]:
    """Collect what OpenTelemetry logs in this thread, instead of printing it."""
    _OTEL_LOGGER.addHandler(handler := _LogCapture(warnings))
    try:
        yield
    finally:
        _OTEL_LOGGER.removeHandler(handler)


def _failure_reason(warnings: str) -> str | None:
    reasons = (match[0] for reason in _FAILURE_REASONS if (match := reason.search(warnings)))
    return next((text.replace(", reason:", "").strip() for text in reasons), None)
