"""Gives a report's services their plain names, with what tells namesakes apart in `labels`."""

from collections.abc import Mapping
from typing import TypeVar

from opsagent.domain.diagnosis import Suspect
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import Report
from opsagent.domain.scope import Place, Scope

_About = TypeVar("_About", Suspect, Evidence)


def placed(report: Report, places: Mapping[str, Place]) -> Report:
    def located(one: _About) -> _About:
        if not (place := places.get(one.service)):
            return one
        full_name = one.service if one.service != place.name else None
        labels = {**place.labels, **one.labels}
        return one.model_copy(
            update={"service": place.name, "full_name": full_name, "labels": labels}
        )

    return report.model_copy(
        update={
            "scope": plainly(report.scope, places),
            "suspects": tuple(map(located, report.suspects)),
            "elsewhere": tuple(map(located, report.elsewhere)),
            "evidence": tuple(map(located, report.evidence)),
        }
    )


def plainly(scope: Scope, places: Mapping[str, Place]) -> Scope:
    names = (places[key].name if key in places else key for key in scope.services)
    return scope.model_copy(update={"services": tuple(dict.fromkeys(names))})


def nearest_namesakes(caller: str, callees: list[str], places: Mapping[str, Place]) -> list[str]:
    """The checkout in staging calls the cart in staging, where there is one."""

    def in_common(callee: str) -> int:
        if caller not in places or callee not in places:
            return 0
        return len(places[caller].labels.items() & places[callee].labels.items())

    most = max(map(in_common, callees))
    return [callee for callee in callees if in_common(callee) == most]
