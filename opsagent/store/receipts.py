"""What has been published where: digests, times and ticket keys, never a report's text.

A receipt outlives its investigation, as the ticket does. Each function works within its caller's
transaction.
"""

from sqlite3 import Connection
from typing import NamedTuple

from opsagent.util.units import MINUTE

# An onset moves by a step or two when the window does.
_SAME_ONSET = 5 * MINUTE


class Receipt(NamedTuple):
    """Named as the columns are."""

    target: str  # a digest of the address
    mark: str  # of the findings
    subject: str  # of what was blamed and, except in a server, asked; whatever the window
    onset: float | None = None
    held_until: float = 0.0  # by whoever is sending it
    sent: float | None = None  # when the last request left that may have arrived
    result: str | None = None  # once it is known to have: a ticket's key, or else empty

    def began_with(self, other: "Receipt") -> bool:
        if self.onset is None or other.onset is None:
            return False
        return abs(self.onset - other.onset) <= _SAME_ONSET


_COLUMNS = ", ".join(Receipt._fields)


def related(connection: Connection, receipt: Receipt) -> list[Receipt]:
    """Those of the same target with its mark or its subject."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM receipts WHERE target = :target AND mark = :mark UNION "
        f"SELECT {_COLUMNS} FROM receipts WHERE target = :target AND subject = :subject",
        receipt._asdict(),
    )
    return list(map(Receipt._make, rows))


def put(connection: Connection, receipt: Receipt) -> None:
    places = ", ".join("?" * len(receipt))
    connection.execute(f"INSERT OR REPLACE INTO receipts ({_COLUMNS}) VALUES ({places})", receipt)
