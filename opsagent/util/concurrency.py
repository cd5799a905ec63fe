"""Deadlines, daemon threads and retry delays."""

import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC
from typing import Any, NamedTuple, TypeVar

from opsagent.errors import OutOfTimeError
from opsagent.util.units import duration

_OUTER: "ContextVar[Deadline | None]" = ContextVar("outer deadline", default=None)

# On Windows, Ctrl-C does not interrupt a wait.
MAX_WAIT_SECONDS = 0.2


class Deadline:
    """Whoever waits for the work calls `cancel` when time is up, or on Ctrl-C."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._started = time.monotonic()
        self._cancelled = False
        self._aborts: set[Callable[[], None]] = set()
        self._lock = threading.Lock()
        if outer := _OUTER.get():
            with outer._lock:
                outer.check()
                outer._aborts.add(self.cancel)

    @staticmethod
    @contextmanager
    def all_within(outer: "Deadline | None") -> Iterator[None]:
        """Cancelling `outer` cancels each deadline that this thread makes inside the block."""
        token = _OUTER.set(outer)
        try:
            yield
        finally:
            _OUTER.reset(token)
        if outer:
            outer.check()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def remaining(self) -> float:
        return 0.0 if self._cancelled else max(0.0, self.seconds - self.elapsed)

    def check(self) -> None:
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


Item = TypeVar("Item")
Result = TypeVar("Result")


class TraceContext(NamedTuple):
    """What a thread is working for. The threads that it starts here inherit it."""

    question: str | None = None  # its trace id, in a conversation
    tool_call: int | None = None  # its step; 0 outside any call, None where that is not known


_ERRAND: ContextVar[TraceContext | None] = ContextVar("errand", default=None)


def trace_context() -> TraceContext:
    return _ERRAND.get() or TraceContext()


@contextmanager
def working_for(**changes: Any) -> Iterator[None]:
    token = _ERRAND.set(trace_context()._replace(**changes))
    try:
        yield
    finally:
        _ERRAND.reset(token)


def start(work: Callable[[], Result], name: str) -> Future[Result]:
    future: Future[Result] = Future()
    inherited = trace_context()

    def run() -> None:
        _ERRAND.set(inherited)
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - handed to whoever waits
            future.set_exception(error)

    threading.Thread(target=run, name=f"opsagent-{name}", daemon=True).start()
    return future


def ends_in_time(future: Future[Result], deadline: Deadline) -> bool:
    """Waits for one or the other."""
    while not future.done() and deadline.remaining:
        wait([future], min(deadline.remaining, MAX_WAIT_SECONDS))
    return future.done()


def within(deadline: Deadline, work: Callable[[], Result]) -> Result:
    """Raises `OutOfTimeError` at the deadline, even if the work cannot be interrupted."""
    future = start(work, "call")
    try:
        if not ends_in_time(future, deadline):
            deadline.check()
        return future.result()
    finally:
        deadline.cancel()


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item], width: int) -> list[Result]:
    """Like `map`, on `width` threads. After one item fails, no further item starts."""
    waiting = list(enumerate(items))[::-1]
    results: dict[int, Result] = {}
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

    for future in [start(drain, "query") for _ in range(min(width, len(items)))]:
        future.result()
    return [results[index] for index in range(len(items))]


def asked_wait(retry_after: str) -> float | None:
    """A Retry-After header, which holds seconds or a date, as seconds from now."""
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    from email.utils import parsedate_to_datetime

    try:
        moment = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())


def backoff(retries: int, first: float, asked: float | None) -> float:
    """Never less than was asked, and jittered so that parallel callers come back apart."""
    longest = first * 2.0**retries
    return (longest / 2 if asked is None else asked) + random.uniform(0, longest / 2)
