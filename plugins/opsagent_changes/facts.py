"""Changes as evidence. None is abnormal: only the diagnosis can tell whether one did harm."""

from opsagent.plugin import Change, ChangeKind, Evidence, Scope, Signal, Unit, one_line
from opsagent_changes.record import ChangeRecord
from opsagent_changes.wording import is_remedy

_MAX_VERSION_LENGTH, _MAX_DESCRIPTION_LENGTH, _SHORT_COMMIT = 60, 100, 10


def change_fact(record: ChangeRecord, scope: Scope) -> Evidence:
    version, previous = (
        one_line(text, _MAX_VERSION_LENGTH) if text else None
        for text in (record.version, record.previous)
    )
    change = Change(
        kind=record.kind or ChangeKind.RELEASE,
        version=version,
        previous=previous,
        commit=one_line(record.commit)[:_SHORT_COMMIT] if record.commit else None,
        remedy=record.remedy or is_remedy(record.description, record.version),
    )
    when = scope.clock(record.time)
    statement = f"{change.described} at {when}"
    if change.kind is ChangeKind.COMMIT:
        statement += ", not known to be deployed"
    if record.description:
        statement += f": {one_line(record.description, _MAX_DESCRIPTION_LENGTH)}"
    fact = _fact(record.service, record, f"{change.name} at {when}", statement)
    return fact.model_copy(update={"onset": record.time, "blur": record.blur, "change": change})


def no_release_fact(service: str, watch: ChangeRecord, since: float, scope: Scope) -> Evidence:
    return _fact(service, watch, "releases", f"no release seen since {scope.clock(since)}")


def _fact(service: str, record: ChangeRecord, measure: str, statement: str) -> Evidence:
    return Evidence(
        service=service,
        labels={"namespace": record.namespace} if record.namespace else {},
        signal=Signal.CHANGE,
        measure=measure,
        statement=statement,
        before=None,
        during=None,
        unit=Unit.COUNT,
        abnormal=False,
        query=record.query,
    )
