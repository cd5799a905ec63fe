"""Threads that cannot keep the process alive.

`ThreadPoolExecutor` joins its threads at exit, so one hung task would outlive its timeout.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from opsagent.domain.deadline import Deadline

Item = TypeVar("Item")
Result = TypeVar("Result")

# On Windows, Ctrl-C does not interrupt a wait.
MAX_WAIT_SECONDS = 0.2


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
