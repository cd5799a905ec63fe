"""A cap on requests in flight, which gives way when the server says that it is busy."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opsagent.util.concurrency import Deadline

_ANSWERS_TO_WIDEN = 20


class ConcurrencyLimit:
    def __init__(self, width: int) -> None:
        self._widest = self.width = width
        self._inside = self._answers = 0
        self._changed = threading.Condition()

    @contextmanager
    def entered(self, deadline: Deadline) -> Iterator[None]:
        with deadline.aborting(self._wake), self._changed:
            while self._inside >= self.width:
                deadline.check()
                self._changed.wait(deadline.remaining)
            deadline.check()
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def narrow(self) -> None:
        with self._changed:
            self.width, self._answers = max(1, self.width // 2), 0

    def note_answer(self) -> None:
        with self._changed:
            self._answers += 1
            if self._answers >= _ANSWERS_TO_WIDEN:
                self.width, self._answers = min(self._widest, self.width + 1), 0
                self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
