"""The report as strict JSON, with times in the zone of its scope."""

from opsagent.domain.report import DryRun, Report


def as_json(document: Report | DryRun) -> str:
    return document.model_dump_json(indent=2, context={"zone": document.scope.zone}) + "\n"
