"""Sends finished traces to a collector, from a thread of its own."""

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
from opsagent.tracing.config import Collector, read_export
from opsagent.tracing.spans import RunTrace
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.tracing.sdk import Pipeline

_LIBRARY = logging.getLogger("opentelemetry")
# Its messages are long, and this is what they come to.
_REASONS = (
    re.compile(r"Connection (refused|aborted)|CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER"),
    re.compile(r"(?<=code: )[45]\d\d, reason:[A-Za-z ]{0,40}|(?<=StatusCode\.)[A-Z_]+"),
    re.compile(r"Failed to resolve|(?<=Transient error )[A-Za-z ]{1,40}(?= encountered)"),
    re.compile(r"timed out|(?<=due to )timeout"),
)

_EXIT_SECONDS = 1.5  # for which the end of the process waits on a collector
_LINGER_SECONDS = 0.5  # lets the report be written before any complaint, and gathers a batch
_MAX_WAITING = 200  # traces; more than that come in only while a collector hangs
_NOT_SENT = "Traces are not sent"


class _LogCapture(logging.Handler):
    def __init__(self, complaints: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._complaints, self._thread = complaints, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if threading.get_ident() == self._thread:
            self._complaints.append(record.getMessage())
        elif logging.lastResort and _LIBRARY.handlers == [self] and not logging.root.handlers:
            logging.lastResort.handle(record)  # a host program's, which this handler would hide


@contextmanager
def collected(complaints: list[str]) -> Iterator[None]:
    _LIBRARY.addHandler(handler := _LogCapture(complaints))
    try:
        yield
    finally:
        _LIBRARY.removeHandler(handler)


def reason_in(complaints: str) -> str | None:
    found = (match[0] for reason in _REASONS if (match := reason.search(complaints)))
    return next((one.replace(", reason:", "").strip() for one in found), None)


_log = logging.getLogger("opsagent.tracing")
_senders: dict[object, "Sender"] = {}


def current_sender() -> "Sender":
    """A host program may change the variables between runs, or fork."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    key = (os.getpid(), frozenset(variables.items()))
    return _senders.get(key) or _senders.setdefault(key, Sender(variables))


# The first finalizer registers the exit hook of them all. Were that urllib3's, made while a trace
# is sent at exit, it would run too late, and print a traceback.
weakref.finalize(_log, lambda: None)


@atexit.register
def _flush_at_exit() -> None:
    with suppress(KeyboardInterrupt):
        for sender in [one for one in _senders.values() if one.process == os.getpid()]:
            if not sender.flush():
                sender.abort()


class Sender:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self.process, self._variables = os.getpid(), variables
        self._lock = threading.Lock()
        self._waiting: list[RunTrace] = []
        self._thread: threading.Thread | None = None  # while there is work
        self._hurried, self._loaded = threading.Event(), False
        self._pipeline: Pipeline | None = None
        self._collector: Collector | None = None
        self._complaints: list[str] = []
        self._failing = False

    def is_ready(self) -> bool:
        """The first call loads the SDK, which cannot be done once Python has begun to exit."""
        with self._lock:
            if not self._loaded:
                with collected(self._complaints):
                    self._load()
                self._loaded = True
        return self._pipeline is not None

    def send(self, trace: RunTrace) -> None:
        with self._lock:
            self._waiting = [*self._waiting[1 - _MAX_WAITING :], trace]
            if not self._thread:
                self._hurried.clear()
                thread = threading.Thread(target=self._work, name="opsagent-traces", daemon=True)
                with suppress(RuntimeError):  # a run that ends while Python does
                    thread.start()
                    self._thread = thread

    def flush(self) -> bool:
        """Whether there is nothing left to wait for."""
        with self._lock:
            if not (thread := self._thread):
                return True
            self._hurried.set()
        thread.join(_EXIT_SECONDS)
        if stuck := thread.is_alive():
            self._fail()
        return not stuck

    def abort(self) -> None:
        """gRPC must not be in the middle of a call when Python ends."""
        if self._pipeline and self._collector and self._collector.grpc and (thread := self._thread):
            self._pipeline.abort()
            thread.join(0.2)

    def _work(self) -> None:
        self._hurried.wait(_LINGER_SECONDS)
        with collected(self._complaints):
            while traces := self._take():
                self._deliver(traces)

    def _take(self) -> list[RunTrace]:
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
            export = read_export(self._variables, self._complaints.append)
            self._collector = export.collector
            from opsagent.tracing.sdk import Pipeline

            self._pipeline = Pipeline(export)
            if self._complaints:
                _log.warning("Tracing: %s", self._quoted(self._complaints[0]))
        except UsageError as error:
            _log.warning("%s: %s", _NOT_SENT, error)
        except Exception as error:  # noqa: BLE001 - the SDK raises all sorts for a bad variable
            _log.warning("%s: %s", _NOT_SENT, self._quoted(str(error)))

    def _deliver(self, traces: Sequence[RunTrace]) -> None:
        pipeline = self._pipeline
        assert pipeline
        try:
            spans = [span for trace in traces for span in pipeline.spans_of(trace)]
            self._complaints.clear()
            if not pipeline.export(spans):
                self._fail()
            elif spans:
                self._failing = False
        except Exception as error:  # noqa: BLE001 - a trace is never worth a traceback
            self._complaints[:] = [f"{type(error).__name__}: {error}"]
            self._fail()

    def _fail(self) -> None:
        """Says so once, until a trace gets through again."""
        with self._lock:
            told, self._failing = self._failing, True
        if not told:
            said = " ".join(self._complaints)
            reason = reason_in(said) or self._quoted(said) or "no answer in time"
            where = f" to {self._collector.address}" if self._collector else ""
            _log.warning("%s%s (%s). Check the collector and OTEL_*.", _NOT_SENT, where, reason)

    def _quoted(self, text: str) -> str:
        return one_line(Masker((), self._collector.secrets if self._collector else ())(text), 120)
