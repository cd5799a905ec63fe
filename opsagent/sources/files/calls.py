"""CSV that says who calls whom."""

from opsagent.domain.evidence import Call, Gap
from opsagent.sources.files.owners import normal
from opsagent.sources.files.rejects import Rejects
from opsagent.sources.files.rows import Table

_COLUMNS = ("caller", "callee")


def holds_calls(table: Table) -> bool:
    return set(_COLUMNS) <= set(table.names)


def read_calls(table: Table, calls: set[Call]) -> list[Gap]:
    rejects, read = Rejects(table.source), 0
    positions = [table.names.index(column) for column in _COLUMNS]
    for line_number, row in table.rows(rejects, max(positions) + 1):
        if table.is_filler(row):
            continue
        caller, callee = (normal(row[position]) for position in positions)
        if caller and callee:
            read += 1
            calls.add(Call(caller, callee))
        else:
            rejects.add(line_number, "a caller or callee is missing")
    return rejects.notes(read, "Each row needs a caller and a callee.")
