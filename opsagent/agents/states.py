"""Facts from a system's own state, and the last words of a process that failed."""

import errno
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from opsagent.analysis.logs.events import read_events
from opsagent.diagnosis.calls import failure_of_call
from opsagent.diagnosis.causes import kind_in_log
from opsagent.domain.evidence import Change, Evidence, Fault
from opsagent.domain.logs import LogLine
from opsagent.domain.products import product_called_in
from opsagent.domain.signals import Signal, Subtype
from opsagent.util.text import excerpt
from opsagent.util.units import Unit, counted

_MAX_QUOTE_LENGTH = 200
_SYSTEM_ERRORS = tuple(map(os.strerror, errno.errorcode))


def state_fact(
    service: str,
    statement: str,
    query: str,
    fault: Fault | None = None,
    *,
    onset: float | None = None,
    ended: float | None = None,
    labels: Mapping[str, str] | None = None,
) -> Evidence:
    """Return evidence of a state or an event. Without a `fault`, it shows that all is normal."""
    return Evidence(
        service=service,
        labels=dict(labels or {}),
        signal=Signal.STATE,
        measure="state",
        statement=statement,
        before=None,
        during=None,
        unit=Unit.UNKNOWN,
        abnormal=fault is not None,
        fault=fault,
        onset=onset,
        ended=ended,
        query=query,
    )


def change_fact(
    service: str,
    statement: str,
    query: str,
    change: Change,
    time: float,
    *,
    blur: float = 0.0,
    labels: Mapping[str, str] | None = None,
) -> Evidence:
    """Return evidence of something that was done to a service, which may be a trigger."""
    return Evidence(
        service=service,
        labels=dict(labels or {}),
        signal=Signal.CHANGE,
        measure=change.name,
        statement=statement,
        before=None,
        during=None,
        unit=Unit.COUNT,
        abnormal=False,
        change=change,
        onset=time,
        blur=blur,
        query=query,
    )


def placement_fact(
    service: str, node: str, pods: int, query: str, *, labels: Mapping[str, str] | None = None
) -> Evidence:
    """Return evidence of where a service runs, which links a saturated node to its victims."""
    return Evidence(
        service=service,
        labels={**(labels or {}), "node": node},
        signal=Signal.OTHER,
        subtype=Subtype.PLACEMENT,
        measure="pods on the node",
        statement=f"had {counted(pods, 'pod')} on {node}",
        before=pods,
        during=pods,
        unit=Unit.COUNT,
        abnormal=False,
        query=query,
    )


class LastWords(NamedTuple):
    text: str
    kind: str  # the kind of cause that the text names, or ""
    datastore: str  # a product such as mysql, if the text reports that datastore's own fault


def last_words(lines: Iterable[LogLine]) -> LastWords | None:
    """Return the latest line that names a cause, or else a specific error, or any trouble."""
    events = read_events(lines)[::-1]
    troubles = [event for event in events if event.is_trouble or event.exception]
    for event in troubles:
        if kind := kind_in_log(event.message, event.cause):
            text = f"{event.cause} {event.line}"
            product = product_called_in(text) if failure_of_call(text) is kind else None
            quoted = event.cause if kind_in_log("", event.cause) else event.message
            return LastWords(_quoted(quoted), kind.value, product.name if product else "")
    # The very last line often says no more than that the process is exiting.
    raised = [e for e in troubles if e.exception or e.message.endswith(_SYSTEM_ERRORS)]
    best = next(iter(raised or troubles or events), None)
    return LastWords(_quoted(best.cause or best.message), "", "") if best else None


def _quoted(text: str) -> str:
    return excerpt(text, _MAX_QUOTE_LENGTH)
