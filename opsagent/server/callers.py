"""Runs the questions of callers on a few threads, while the others wait their turn."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from opsagent.server.refusals import HttpError
from opsagent.util.concurrency import Deadline, start
from opsagent.util.units import DAY

Result = TypeVar("Result")

# Each run sends several queries at once, to servers that are having a bad night.
WORKERS = 4
MAX_CALLERS = 64


class RequestPool:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(WORKERS)
        self._closed = asyncio.Event()
        self._runs: set[asyncio.Task[Any]] = set()

    def count(self) -> int:
        return len(self._runs)

    def close(self) -> None:
        self._closed.set()

    async def serve(self, request: Request, work: Callable[[Deadline], Result]) -> Result:
        """The deadline is cancelled when the caller hangs up, or the server stops."""
        if self.count() >= MAX_CALLERS:
            raise HttpError(
                429, f"{MAX_CALLERS} questions are being answered or waiting.", "Ask again soon."
            )
        cancel = Deadline(DAY)  # each task has its own limit
        run = asyncio.create_task(self._in_turn(work, cancel))
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        # The body has been read, so the one message that can still come is the hang-up.
        gone = asyncio.ensure_future(request.receive())
        closed = asyncio.create_task(self._closed.wait())
        ends: list[asyncio.Future[Any]] = [run, gone, closed]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if run.done():
                return run.result()
            if gone.done():
                raise ClientDisconnect
            raise HttpError(503, "The server is stopping.", "Ask again soon.")
        finally:
            cancel.cancel()
            for end in ends:
                end.cancel()

    async def _in_turn(self, work: Callable[[Deadline], Result], cancel: Deadline) -> Result:
        await self._turns.acquire()
        thread = asyncio.wrap_future(start(lambda: work(cancel), "caller"))
        thread.add_done_callback(self._ended)  # only then, whenever its caller left
        return await asyncio.shield(thread)

    def _ended(self, thread: asyncio.Future[Any]) -> None:
        self._turns.release()
        thread.exception()  # or asyncio would log one that no caller is left to hear
