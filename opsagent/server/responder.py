"""The work on one episode: investigate, save the report, publish it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

from opsagent.app.history import added, compared
from opsagent.app.investigation import prepare_for_alerts
from opsagent.app.publishing import announce
from opsagent.app.runtime import ServerRuntime, SettingsChangedError
from opsagent.domain.evidence import AlertGroup
from opsagent.domain.report import Report
from opsagent.errors import SourceError, UsageError
from opsagent.publish.base import PublishError
from opsagent.server.apology import apology, title_of
from opsagent.server.journal import ServerLog, described
from opsagent.store import incidents
from opsagent.store.database import Database, StoreError
from opsagent.store.incidents import read_report
from opsagent.store.queue import AlertJob, leave, note_report, postpone, put_back, read_group
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line
from opsagent.util.units import duration, listed

Result = TypeVar("Result")

# Long enough for a source to restart. After that, "could not look" is the news.
INVESTIGATION_WAITS = (5, 15, 40, 120)
PUBLISHING_WAITS = (5, 15, 40, 120, 300, 900, 1800, 3600)
MAX_CRASHES = 3
_STORE_WAIT = 2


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
