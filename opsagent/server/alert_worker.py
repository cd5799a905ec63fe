"""Queues alerts, and investigates, saves and publishes each group when it is due."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

from opsagent.app.history import added, compared
from opsagent.app.investigation import prepare_for_alerts
from opsagent.app.publishing import announce
from opsagent.app.runtime import Runtime, ServerRuntime, SettingsChangedError
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.evidence import AlertGroup, Gap
from opsagent.domain.report import Report
from opsagent.domain.scope import Scope
from opsagent.errors import SourceError, UsageError
from opsagent.publish.base import PublishError
from opsagent.server.middleware import ServerLog, described
from opsagent.store import incidents, queue
from opsagent.store.database import Database, StoreError
from opsagent.store.incidents import read_report
from opsagent.store.queue import (
    AlertJob,
    QueueResult,
    first_vacant,
    if_vacant,
    leave,
    note_report,
    postpone,
    put_back,
    read_group,
    take,
    waiting,
)
from opsagent.util.concurrency import Deadline, start
from opsagent.util.text import one_line
from opsagent.util.units import DAY, duration, listed

WORKERS = 4  # apart from the callers', so that neither starves the other
_LOOK_SECONDS = 1.0

_MAX_ALERTS = 20

# Long enough for a source to restart. After that, "could not look" is the news.
INVESTIGATION_WAITS = (5, 15, 40, 120)
PUBLISHING_WAITS = (5, 15, 40, 120, 300, 900, 1800, 3600)
MAX_CRASHES = 3
_STORE_WAIT = 2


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


def title_of(group: AlertGroup) -> str:
    return one_line(listed(list(dict.fromkeys(alert.name for alert in group.alerts))), 120)


def apology(desk: Runtime, group: AlertGroup, why: str) -> Report:
    now, zone = desk.clock(None)
    start, why = min(now, *(alert.started for alert in group.alerts)), one_line(desk.mask(why), 600)
    return Report(
        trace_id=secrets.token_hex(16),
        question=f"Why did {title_of(group)} fire?",
        verdict=Verdict.INCONCLUSIVE,
        degraded=True,
        has_data=False,
        simulated=desk.simulated,
        summary=f"{title_of(group)} could not be investigated. {why}",
        scope=Scope(start=start, end=now, baseline_start=start, timezone=zone.key),
        alerts=group.alerts[:_MAX_ALERTS],
        gaps=(Gap(text=why, partial=True),),
    )


Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class AlertInvestigator:
    desk: ServerRuntime
    database: Database
    journal: ServerLog
    destinations: Sequence[str]
    public_url: str | None

    def respond(self, chore: AlertJob, cancel: Deadline) -> None:
        # The last try is only for the apology.
        if chore.crashes >= MAX_CRASHES + (not chore.report):
            self.journal.say(f"Gave up on {chore.report or 'an alert'}, as each try broke off.")
            self.journal.abandoned.inc()
            self._write(cancel, lambda connection: leave(connection, chore.number, ()))
        elif chore.report:
            self._publish(chore, chore.report, cancel)
        elif report := self._investigate(chore, read_group(chore.alerts or ""), cancel):
            saved = self._write(cancel, partial(self._save, chore, report))
            self.journal.note_report(saved, "alert")

    def _investigate(self, chore: AlertJob, group: AlertGroup, cancel: Deadline) -> Report | None:
        """None where it is postponed."""
        if chore.crashes >= MAX_CRASHES:
            self.journal.abandoned.inc()
            return apology(self.desk, group, f"The server died {MAX_CRASHES} times while at it.")
        last = chore.tries >= len(INVESTIGATION_WAITS)
        try:
            desk = self.desk.for_a_run()
            report = prepare_for_alerts(desk, group).unfiled(lambda event: None, cancel)
            if not report.tasks:
                raise UsageError(report.summary)
            if report.degraded and not (report.has_data or last):
                raise SourceError(next((g.text for g in report.gaps if g.degrades), report.summary))
            with suppress(StoreError):  # that must not cost the findings
                report = compared(report, desk)
            return report
        except Exception as error:  # noqa: BLE001 - the engineer is to hear of any
            cancel.check()
            if last:
                self.journal.abandoned.inc()
                return apology(self.desk, group, described(error))
            wait = INVESTIGATION_WAITS[chore.tries]
            again = f"Will try {title_of(group)} again in {duration(wait)}."
            self.journal.say(f"{again} {described(error)}", error)
            self._postpone(chore, wait, cancel)
            return None

    def _save(self, chore: AlertJob, report: Report, connection: Connection) -> Report:
        """In one transaction with the episode, so that no restart makes a second report."""
        saved = added(connection, report, self.desk)
        note_report(connection, chore.number, saved.id or "")
        leave(connection, chore.number, self.destinations)
        put_back(connection, [chore.number])
        return saved

    def _publish(self, chore: AlertJob, id_: str, cancel: Deadline) -> None:
        report = self._write(cancel, partial(_stored, id_))
        left = [one for one in chore.destinations.split() if report and one in self.destinations]
        wait: float | None = next(iter(PUBLISHING_WAITS[chore.tries :]), None)
        for destination in left[:]:
            cancel.check()
            asked = self._send(report, destination, is_last=wait is None) if report else None
            if wait is None or asked is None:
                left.remove(destination)
                self._write(cancel, lambda connection: leave(connection, chore.number, left))
            else:
                wait = max(wait, min(asked, PUBLISHING_WAITS[-1]))
        if left and wait:
            self.journal.say(f"{id_}: Will try {listed(left)} again in {duration(wait)}.")
            self._postpone(chore, wait, cancel)
        else:
            self._write(cancel, lambda connection: leave(connection, chore.number, ()))

    def _send(self, report: Report, destination: str, is_last: bool) -> float | None:
        """The seconds that another try must wait at least, or None where there is to be none."""
        link = self.public_url and f"{self.public_url}/reports/{report.id}.html"
        try:
            said, is_new = announce(self.desk.for_a_run(), report, destination, link)
        except Exception as error:  # noqa: BLE001 - the other destinations still get theirs
            wait = None if is_last else _wait_after(error)
            status, end = ("failed", "; gave up") if wait is None else ("postponed", "")
            why = one_line(described(error))
            self.journal.say(f"{report.id} did not reach {destination}{end}. {why}", error)
            self.journal.publications.labels(destination, status).inc()
            return wait
        self.journal.say(f"{report.id}: {said}")
        self.journal.publications.labels(destination, "sent" if is_new else "skipped").inc()
        return None

    def _postpone(self, chore: AlertJob, wait: float, cancel: Deadline) -> None:
        until = time.time() + wait
        self._write(cancel, lambda connection: postpone(connection, chore.number, until))

    def _write(self, cancel: Deadline, change: Callable[[Connection], Result]) -> Result:
        """Outlasts a store that is locked or full, as what was done must not be done again."""
        said = False
        while True:
            try:
                with self.database.writing() as connection:
                    return change(connection)
            except StoreError as error:
                if not said:
                    self.journal.say(f"The work on an alert has to wait. {error}")
                said = True
            cancel.sleep(_STORE_WAIT)


def _wait_after(error: Exception) -> float | None:
    if isinstance(error, PublishError) and error.may_pass:
        return error.wait
    return 0.0 if isinstance(error, SettingsChangedError) else None


def _stored(id_: str, connection: Connection) -> Report | None:
    """None once it has been deleted."""
    kept = incidents.entry_of(connection, id_)
    return read_report(incidents.written_of(connection, id_)) if kept else None
