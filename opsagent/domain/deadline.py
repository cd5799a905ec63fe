"""A time limit that can also interrupt whatever is blocked under it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opsagent.domain.errors import OutOfTimeError
from opsagent.domain.units import duration

_OUTER: "ContextVar[Deadline | None]" = ContextVar("outer deadline", default=None)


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
