"""The right to send one report to one place, which one thread of one process holds at a time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from opsagent.publish.errors import PublishError
from opsagent.store import queue
from opsagent.store.database import Database, StoreError
from opsagent.store.queue import Receipt
from opsagent.util.concurrency import Deadline

# Beyond the holder's own time limit, after which it is taken to have been killed.
_GRACE_SECONDS = 15.0
_POLL_SECONDS = 0.1


@dataclass
class PublishLock:
    database: Database
    receipt: Receipt
    kin: list[Receipt]  # of other reports on the same subject

    def note_sent(self, when: float | None) -> None:
        """Before a request leaves, so that a crash leaves it in doubt; None once it is refused."""
        receipt = self.receipt._replace(sent=when)
        with self.database.writing() as connection:
            queue.put(connection, receipt)
        self.receipt = receipt

    def settle(self, result: str) -> None:
        self.receipt = self.receipt._replace(result=result)

    def settle_kin(self, kin: Receipt, result: str) -> None:
        with self.database.writing() as connection:
            queue.put(connection, kin._replace(result=result))


@contextmanager
def claimed(database: Database, blank: Receipt, deadline: Deadline) -> Iterator[PublishLock]:
    while not (claim := _taken(database, blank, deadline.remaining + _GRACE_SECONDS)):
        # The rest of the time is for sending.
        if deadline.elapsed > deadline.seconds / 2:
            raise PublishError(
                "Another opsagent is publishing this report, or was stopped while it did.",
                may_pass=True,
                wait=deadline.remaining + _GRACE_SECONDS,
            )
        time.sleep(_POLL_SECONDS)
    try:
        yield claim
    finally:
        # If this is lost, the hold runs out and the receipt stays in doubt, which is safe.
        with suppress(StoreError), database.writing() as connection:
            queue.put(connection, claim.receipt._replace(held_until=0.0))


def _taken(database: Database, blank: Receipt, seconds: float) -> PublishLock | None:
    with database.writing() as connection:
        now, related = time.time(), queue.related(connection, blank)
        if any(one.held_until > now for one in related):
            return None
        own = next((one for one in related if one.mark == blank.mark), blank)
        held = own._replace(held_until=now + seconds)
        queue.put(connection, held)
    return PublishLock(database, held, [one for one in related if one is not own])
