"""The report as strict JSON, with times in the zone of its scope."""

from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from opsagent.domain.report import DryRun, Report

if TYPE_CHECKING:
    from opsagent.domain.answer import Answer


def as_json(document: Report | DryRun) -> str:
    return document.model_dump_json(indent=2, context={"zone": document.scope.zone}) + "\n"


def answer_json(answer: "Answer", indent: int | None) -> str:
    return answer.model_dump_json(indent=indent, context={"zone": ZoneInfo(answer.timezone)}) + "\n"
