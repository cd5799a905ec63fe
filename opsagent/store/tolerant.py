"""Reads a report that another release wrote, leaving out what this one does not know."""

import json
from typing import Any

from pydantic import ValidationError

from opsagent.domain.report import Report

# Where a value is new, the word that this release has for "something else".
_STAND_INS = {"kind": "unknown", "unit": "unknown", "signal": "other", "verdict": "inconclusive"}


def read_report(written: str) -> Report | None:
    """None where not even its question, verdict, summary and scope can be read."""
    try:
        data = json.loads(written)
    except ValueError:
        return None
    while True:
        try:
            return _without_loose_ends(Report.model_validate(data))
        except ValidationError as error:
            faults = error.errors()
        unknown = [fault for fault in faults if fault["type"] == "extra_forbidden"]
        # Any other repair may move the items of a list, and with them the other faults.
        for fault in unknown or faults[:1]:
            place = fault["loc"][:-1] if fault["type"] == "missing" else fault["loc"]
            if not place:
                return None
            _repair(data, place, fault["type"] == "enum")


def _repair(data: Any, place: tuple[int | str, ...], new_word: bool) -> None:
    *path, last = place
    for step in path:
        data = data[step]
    stand_in = _STAND_INS.get(str(last)) if new_word else None
    if stand_in and data[last] != stand_in:
        data[last] = stand_in
    else:
        del data[last]


def _without_loose_ends(report: Report) -> Report:
    """The views look up the evidence of a suspect, some of which may have been left out."""
    known = {fact.id for fact in report.evidence}
    suspects = tuple(
        one.model_copy(
            update={
                "evidence": tuple(id_ for id_ in one.evidence if id_ in known),
                "trigger": one.trigger if one.trigger in known else None,
            }
        )
        for one in report.suspects
    )
    return report.model_copy(update={"suspects": suspects})
