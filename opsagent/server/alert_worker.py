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

from opsagent.app.history import insert_report
from opsagent.app.investigation import investigate
from opsagent.app.publishing import publish_if_new
from opsagent.app.runtime import Runtime, ServerRuntime, SettingsChangedError
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.evidence import AlertGroup, Gap
from opsagent.domain.report import Report
from opsagent.domain.scope import Scope
from opsagent.errors import SourceError, UsageError
from opsagent.publish.base import PublishError
from opsagent.server.middleware import ServerLog, describe_error
from opsagent.store import incidents, queue
from opsagent.store.database import Database, StoreError
from opsagent.store.incidents import read_report
from opsagent.store.masked import masked_json
from opsagent.store.queue import (
    AlertJob,
    QueueResult,
    acquire_free_lock,
    count_waiting,
    enqueue,
    postpone,
    read_group,
    record_report,
    release_jobs,
    set_destinations,
    try_lock,
)
from opsagent.util.concurrency import Deadline, start_thread
from opsagent.util.text import one_line
from opsagent.util.units import DAY, duration, listed

WORKERS = 4  # apart from the threads for requests, so that neither starves the other
_POLL_SECONDS = 1.0

_MAX_ALERTS = 20  # in the report of a failure

# The seconds between tries, which let a source restart. After the last, the failure is reported.
INVESTIGATION_WAITS = (5, 15, 40, 120)
PUBLISHING_WAITS = (5, 15, 40, 120, 300, 900, 1800, 3600)
MAX_CRASHES = 3
_STORE_WAIT_SECONDS = 2


class AlertWorker:
    """Queues alerts and starts their jobs. A job stays with its server while that server lives."""

    def __init__(
        self,
        database: Database,
        context: str,
        log: ServerLog,
        work: Callable[[AlertJob, Deadline], None],
    ) -> None:
        self.database, self._context, self._log, self._work = database, context, log, work
        self._running: dict[Future[None], tuple[AlertJob, Deadline]] = {}
        self._wake, self._stopping = threading.Event(), False
        self._dispatching = threading.Lock()
        with database.writing() as connection:
            self._lock = acquire_free_lock(database, context)
            queue.adopt_jobs(connection, context, self._lock.number, self._lock.number)

    def start(self) -> None:
        start_thread(self._dispatch_forever, "alert-worker")

    def take(self, group: AlertGroup) -> QueueResult:
        """Queue a group of alerts. It is on disk when this returns."""
        with self.database.writing() as connection:
            taken = enqueue(connection, self._context, self._lock.number, group, time.time())
        if taken is QueueResult.QUEUED:
            self._wake.set()
        return taken

    def stop(self, grace_seconds: float) -> None:
        """Cancel running jobs, and requeue them for the next start. That counts as no crash."""
        with self._dispatching:
            self._stopping = True
        for _, cancel in self._running.values():
            cancel.cancel()
        wait(self._running, grace_seconds)
        if numbers := [job.number for job, _ in self._running.values()]:
            with suppress(StoreError), self.database.writing() as connection:
                queue.release_jobs(connection, numbers)

    def _dispatch_forever(self) -> None:
        last_error = ""
        while True:
            self._wake.clear()
            try:
                with self._dispatching:
                    if self._stopping:
                        return
                    started = self._dispatch()
            except Exception as error:  # noqa: BLE001 - no alert is investigated without this loop
                if last_error != (last_error := describe_error(error)):
                    self._log.say(f"Alerts have to wait. {last_error}", error)
                started = False
            else:
                last_error = ""
            if not started:
                self._wake.wait(_POLL_SECONDS)

    def _dispatch(self) -> bool:
        self._clear_ended()
        with self.database.reading() as connection:
            self._log.episodes.set(count_waiting(connection, self._context))
            others = queue.busy_workers(connection, self._context) - {self._lock.number}
            job = queue.next_due(connection, self._context, self._lock.number, time.time())
        for number in others:
            self._adopt(number)
        if not (job and self._has_room(job)):
            return False
        with self.database.writing() as connection:
            queue.start_job(connection, job.number)
        cancel = Deadline(DAY)  # each task has its own limit
        future = start_thread(partial(self._work, job, cancel), "alert")
        self._running[future] = job, cancel
        future.add_done_callback(lambda _: self._wake.set())
        return True

    def _clear_ended(self) -> None:
        for future in [future for future in self._running if future.done()]:
            if error := future.exception():
                with self.database.writing() as connection:
                    queue.record_crash(connection, self._running[future][0].number)
                self._log.say(f"The worker crashed on an alert. {describe_error(error)}", error)
            del self._running[future]

    def _has_room(self, job: AlertJob) -> bool:
        """Whether a job may start. One that has crashed runs alone, so that no other is blamed."""
        busy = [other for other, _ in self._running.values()]
        return not busy or (len(busy) < WORKERS and not any(j.crashes for j in (job, *busy)))

    def _adopt(self, number: int) -> None:
        """Take over the jobs of the server with this lock, if it has died."""
        # The transaction keeps a starting server from finding the lock held by this check.
        with self.database.writing() as connection:
            if vacant := try_lock(self.database, self._context, number):
                with closing(vacant):
                    queue.adopt_jobs(connection, self._context, number, self._lock.number)


def _title_of(group: AlertGroup) -> str:
    return one_line(listed(list(dict.fromkeys(alert.name for alert in group.alerts))), 120)


def _failure_report(runtime: Runtime, group: AlertGroup, why: str) -> Report:
    """Return a report on alerts that could not be investigated, so that they do not vanish."""
    now, zone = runtime.clock()
    start, why = (
        min(now, *(alert.started for alert in group.alerts)),
        one_line(runtime.mask(why), 600),
    )
    return Report(
        trace_id=secrets.token_hex(16),
        question=f"Why did {_title_of(group)} fire?",
        verdict=Verdict.INCONCLUSIVE,
        degraded=True,
        has_data=False,
        simulated=runtime.simulated,
        summary=f"{_title_of(group)} could not be investigated. {why}",
        scope=Scope(start=start, end=now, baseline_start=start, timezone=zone.key),
        alerts=group.alerts[:_MAX_ALERTS],
        gaps=(Gap(text=why, partial=True),),
    )


_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class AlertInvestigator:
    """Does the next step of a job: investigate and save, or publish."""

    runtime: ServerRuntime
    database: Database
    log: ServerLog
    destinations: Sequence[str]
    public_url: str | None

    def handle(self, job: AlertJob, cancel: Deadline) -> None:
        # A job with no report gets one more try, in which only its failure is reported.
        if job.crashes >= MAX_CRASHES + (not job.report):
            self.log.say(
                f"Dropped {job.report or 'an alert group'}: the worker crashed on every attempt."
            )
            self.log.abandoned.inc()
            self._write(cancel, lambda connection: set_destinations(connection, job.number, ()))
        elif job.report:
            self._publish(job, job.report, cancel)
        elif report := self._investigate(job, cancel):
            saved = self._write(cancel, partial(self._save, job, report))
            self.log.note_report(saved, "alert")

    def _investigate(self, job: AlertJob, cancel: Deadline) -> Report | None:
        """Return the report, or None if the job was postponed."""
        group = read_group(masked_json(job.alerts or "", self.runtime.mask))
        if job.crashes >= MAX_CRASHES:
            self.log.abandoned.inc()
            return _failure_report(
                self.runtime, group, f"The server died {MAX_CRASHES} times while investigating it."
            )
        last = job.tries >= len(INVESTIGATION_WAITS)
        try:
            runtime = self.runtime.for_request()
            report = investigate(runtime, alerts=group, cancel=cancel, caller_saves=True)
            if not report.tasks:
                raise UsageError(report.summary)
            if report.degraded and not (report.has_data or last):
                raise SourceError(next((g.text for g in report.gaps if g.degrades), report.summary))
            return report
        except Exception as error:  # noqa: BLE001 - every failure must be reported
            cancel.check()
            if last:
                self.log.abandoned.inc()
                return _failure_report(self.runtime, group, describe_error(error))
            wait = INVESTIGATION_WAITS[job.tries]
            again = f"Will try {_title_of(group)} again in {duration(wait)}."
            self.log.say(f"{again} {describe_error(error)}", error)
            self._postpone(job, wait, cancel)
            return None

    def _save(self, job: AlertJob, report: Report, connection: Connection) -> Report:
        """Save the report and update the job in one transaction, so a restart makes no second."""
        saved = insert_report(connection, report, self.runtime)
        record_report(connection, job.number, saved.id or "")
        set_destinations(connection, job.number, self.destinations)
        release_jobs(connection, [job.number])
        return saved

    def _publish(self, job: AlertJob, id_: str, cancel: Deadline) -> None:
        report = self._write(cancel, partial(_stored, id_))
        left = [name for name in job.destinations.split() if report and name in self.destinations]
        wait: float | None = next(iter(PUBLISHING_WAITS[job.tries :]), None)
        for destination in left[:]:
            cancel.check()
            asked = self._send(report, destination, is_last=wait is None) if report else None
            if wait is None or asked is None:
                left.remove(destination)
                self._write(
                    cancel, lambda connection: set_destinations(connection, job.number, left)
                )
            else:
                wait = max(wait, min(asked, PUBLISHING_WAITS[-1]))
        if left and wait:
            self.log.say(f"{id_}: Will try {listed(left)} again in {duration(wait)}.")
            self._postpone(job, wait, cancel)
        else:
            self._write(cancel, lambda connection: set_destinations(connection, job.number, ()))

    def _send(self, report: Report, destination: str, is_last: bool) -> float | None:
        """Publish once. Return the least seconds to wait before a retry, or None for no retry."""
        link = self.public_url and f"{self.public_url}/reports/{report.id}.html"
        try:
            message, is_new = publish_if_new(self.runtime.for_request(), report, destination, link)
        except Exception as error:  # noqa: BLE001 - the other destinations still get theirs
            wait = None if is_last else _wait_after(error)
            status, end = ("failed", "; gave up") if wait is None else ("postponed", "")
            why = one_line(describe_error(error))
            self.log.say(f"{report.id} did not reach {destination}{end}. {why}", error)
            self.log.publications.labels(destination, status).inc()
            return wait
        self.log.say(f"{report.id}: {message}")
        self.log.publications.labels(destination, "sent" if is_new else "skipped").inc()
        return None

    def _postpone(self, job: AlertJob, wait: float, cancel: Deadline) -> None:
        until = time.time() + wait
        self._write(cancel, lambda connection: postpone(connection, job.number, until))

    def _write(self, cancel: Deadline, change: Callable[[Connection], _Result]) -> _Result:
        """Write to the store, retrying while it is locked or full, so that no work is repeated."""
        warned = False
        while True:
            try:
                with self.database.writing() as connection:
                    return change(connection)
            except StoreError as error:
                if not warned:
                    self.log.say(f"The work on an alert has to wait. {error}")
                warned = True
            cancel.sleep(_STORE_WAIT_SECONDS)


def _wait_after(error: Exception) -> float | None:
    if isinstance(error, PublishError) and error.retryable:
        return error.wait
    return 0.0 if isinstance(error, SettingsChangedError) else None


def _stored(id_: str, connection: Connection) -> Report | None:
    """Return the saved report, or None if it has been deleted."""
    kept = incidents.entry_of(connection, id_)
    return read_report(incidents.report_json_of(connection, id_)) if kept else None
