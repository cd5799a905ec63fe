"""Takes alerts in, and starts each episode's work when it is due."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial

from opsagent.domain.evidence import AlertGroup
from opsagent.server.journal import ServerLog, described
from opsagent.store import queue
from opsagent.store.database import Database, StoreError
from opsagent.store.queue import AlertJob, QueueResult, first_vacant, if_vacant, take, waiting
from opsagent.util.concurrency import Deadline, start
from opsagent.util.units import DAY

WORKERS = 4  # apart from the callers', so that neither starves the other
_LOOK_SECONDS = 1.0


class AlertWorker:
    """An episode is the work of the server that accepted it, for as long as that one lives."""

    def __init__(
        self,
        database: Database,
        context: str,
        journal: ServerLog,
        work: Callable[[AlertJob, Deadline], None],
    ) -> None:
        self.database, self._context, self._journal, self._work = database, context, journal, work
        self._running: dict[Future[None], tuple[AlertJob, Deadline]] = {}
        self._news, self._stopping = threading.Event(), False
        self._dispatching = threading.Lock()
        with database.writing() as connection:
            self._seat = first_vacant(database, context)
            queue.adopt(connection, context, self._seat.number, self._seat.number)

    def start(self) -> None:
        start(self._keep, "watch")

    def take(self, group: AlertGroup) -> QueueResult:
        """It is on disk when this returns."""
        with self.database.writing() as connection:
            taken = take(connection, self._context, self._seat.number, group, time.time())
        if taken is QueueResult.QUEUED:
            self._news.set()
        return taken

    def stop(self, patience: float) -> None:
        """What is cut short waits for the next start, and does not count as a crash."""
        with self._dispatching:
            self._stopping = True
        for _, cancel in self._running.values():
            cancel.cancel()
        wait(self._running, patience)
        if numbers := [chore.number for chore, _ in self._running.values()]:
            with suppress(StoreError), self.database.writing() as connection:
                queue.put_back(connection, numbers)

    def _keep(self) -> None:
        trouble = ""
        while True:
            self._news.clear()
            try:
                with self._dispatching:
                    if self._stopping:
                        return
                    started = self._dispatch()
            except Exception as error:  # noqa: BLE001 - no alert is investigated without this loop
                if trouble != (trouble := described(error)):
                    self._journal.say(f"Alerts have to wait. {trouble}", error)
                started = False
            else:
                trouble = ""
            if not started:
                self._news.wait(_LOOK_SECONDS)

    def _dispatch(self) -> bool:
        self._clear_ended()
        with self.database.reading() as connection:
            self._journal.episodes.set(waiting(connection, self._context))
            others = queue.seats(connection, self._context) - {self._seat.number}
            chore = queue.next_due(connection, self._context, self._seat.number, time.time())
        for number in others:
            self._adopt(number)
        if not (chore and self._has_room(chore)):
            return False
        with self.database.writing() as connection:
            queue.begin(connection, chore.number)
        cancel = Deadline(DAY)  # each task has its own limit
        future = start(partial(self._work, chore, cancel), "alert")
        self._running[future] = chore, cancel
        future.add_done_callback(lambda _: self._news.set())
        return True

    def _clear_ended(self) -> None:
        for future in [one for one in self._running if one.done()]:
            if error := future.exception():
                with self.database.writing() as connection:
                    queue.note_crash(connection, self._running[future][0].number)
                self._journal.say(f"The work on an alert broke off. {described(error)}", error)
            del self._running[future]

    def _has_room(self, chore: AlertJob) -> bool:
        """After a crash each suspect runs alone, so that only the guilty one is given up."""
        busy = [one for one, _ in self._running.values()]
        return not busy or (len(busy) < WORKERS and not any(one.crashes for one in (chore, *busy)))

    def _adopt(self, number: int) -> None:
        # In a transaction, so that no starting server finds the seat taken by this look at it.
        with self.database.writing() as connection:
            if vacant := if_vacant(self.database, self._context, number):
                with closing(vacant):
                    queue.adopt(connection, self._context, number, self._seat.number)
