"""Deadlines, daemon threads and retry delays.

Work runs on daemon threads because `ThreadPoolExecutor` joins its threads at exit, so one hung task
would keep the process alive after its timeout.
"""

import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar

from opsagent.errors import OutOfTimeError
from opsagent.util.units import duration

_OUTER_DEADLINE: "ContextVar[Deadline | None]" = ContextVar("outer deadline", default=None)

# Waits are split into short ones, because on Windows Ctrl-C does not interrupt a wait.
MAX_WAIT_SECONDS = 0.2


_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Deadline:
    """A time limit that can also interrupt the work that is blocked under it.

    It has no timer: the thread that waits for the work calls `cancel` on timeout or on Ctrl-C.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._started = time.monotonic()
        self._cancelled = False
        self._aborts: set[Callable[[], None]] = set()
        self._lock = threading.Lock()
        if outer := _OUTER_DEADLINE.get():
            with outer._lock:
                outer.check()
                outer._aborts.add(self.cancel)

    @staticmethod
    @contextmanager
    def all_within(outer: "Deadline | None") -> Iterator[None]:
        """Make `outer` cancel every deadline that this thread creates inside the block."""
        token = _OUTER_DEADLINE.set(outer or _OUTER_DEADLINE.get())
        try:
            yield
        finally:
            _OUTER_DEADLINE.reset(token)
        if outer:
            outer.check()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def remaining(self) -> float:
        return 0.0 if self._cancelled else max(0.0, self.seconds - self.elapsed)

    def check(self) -> None:
        """Raise `OutOfTimeError` if the deadline has passed or was cancelled."""
        if not self.remaining:
            raise OutOfTimeError(f"No result within {duration(self.seconds)}.", "Raise --timeout.")

    def sleep(self, seconds: float) -> None:
        woken = threading.Event()
        with self.aborting(woken.set):
            woken.wait(seconds)
        self.check()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            aborts = list(self._aborts)
        for abort in aborts:
            abort()

    @contextmanager
    def aborting(self, abort: Callable[[], None]) -> Iterator[None]:
        """Call `abort` if the work is cancelled while inside this block."""
        with self._lock:
            self.check()
            self._aborts.add(abort)
        try:
            yield
        finally:
            with self._lock:
                self._aborts.discard(abort)


class TraceContext(NamedTuple):
    """The question and tool call that a thread works for. Threads started here inherit it."""

    question: str | None = None  # the question's trace id, in a conversation
    tool_call: int | None = None  # the call's step; 0 outside any call, None if unknown


_TRACE_CONTEXT: ContextVar[TraceContext | None] = ContextVar("trace context", default=None)


def trace_context() -> TraceContext:
    return _TRACE_CONTEXT.get() or TraceContext()


@contextmanager
def use_trace_context(**changes: Any) -> Iterator[None]:
    """Set fields of this thread's `TraceContext` for the length of the block."""
    token = _TRACE_CONTEXT.set(trace_context()._replace(**changes))
    try:
        yield
    finally:
        _TRACE_CONTEXT.reset(token)


def start_thread(work: Callable[[], _Result], name: str) -> Future[_Result]:
    """Run `work` on a new daemon thread, and return its future."""
    future: Future[_Result] = Future()
    inherited = trace_context()

    def run() -> None:
        _TRACE_CONTEXT.set(inherited)
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - handed to whoever waits
            future.set_exception(error)

    threading.Thread(target=run, name=f"opsagent-{name}", daemon=True).start()
    return future


def wait_until_done(future: Future[_Result], deadline: Deadline) -> bool:
    """Wait for the future or the deadline, and return whether the future finished."""
    while not future.done() and deadline.remaining:
        wait([future], min(deadline.remaining, MAX_WAIT_SECONDS))
    return future.done()


def run_with_deadline(deadline: Deadline, work: Callable[[], _Result]) -> _Result:
    """Run `work`, and raise `OutOfTimeError` at the deadline even if it cannot be interrupted."""
    future = start_thread(work, "call")
    try:
        if not wait_until_done(future, deadline):
            deadline.check()
        return future.result()
    finally:
        deadline.cancel()


def side_by_side(
    work: Callable[[_Item], _Result], items: Sequence[_Item], width: int
) -> list[_Result]:
    """Map `work` over `items` on `width` threads. After one item fails, no further item starts."""
    waiting = list(enumerate(items))[::-1]
    results: dict[int, _Result] = {}
    lock = threading.Lock()

    def drain() -> None:
        while True:
            with lock:
                if not waiting:
                    return
                index, item = waiting.pop()
            try:
                results[index] = work(item)
            except BaseException:
                with lock:
                    waiting.clear()
                raise

    for future in [start_thread(drain, "query") for _ in range(min(width, len(items)))]:
        future.result()
    return [results[index] for index in range(len(items))]


def parse_retry_after(retry_after: str) -> float | None:
    """Return the seconds to wait that a Retry-After header gives, as a number or as a date."""
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    try:
        moment = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())


def backoff(retries: int, first: float, asked: float | None) -> float:
    """Return the delay before a retry: exponential with jitter, and at least `asked` seconds."""
    longest = first * 2.0**retries
    return (longest / 2 if asked is None else asked) + random.uniform(0, longest / 2)
