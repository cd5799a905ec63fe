"""The fields of a ticket, within Jira's limits."""

import json
from dataclasses import replace
from typing import Any

from opsagent.publish.destination import Publication
from opsagent.publish.document import Document, DocumentLine
from opsagent.publish.fitting import ever_shorter, length
from opsagent.publish.jira.adf import as_adf
from opsagent.publish.jira.wiki import as_wiki
from opsagent.settings.connections import JiraSettings
from opsagent.util.text import one_line

_MAX_SUMMARY_LENGTH, _MAX_DESCRIPTION_LENGTH = 254, 32_767


def label_for(mark: str) -> str:
    return f"opsagent-{mark}"


def fields_of(parcel: Publication, settings: JiraSettings, mark: str) -> dict[str, Any]:
    """The mark is in the description too, as a project may not take labels."""
    document = parcel.document
    document = replace(document, closing=[*document.closing, DocumentLine(label_for(mark), "Mark")])
    given = settings.fields.get("labels", [])
    labels = [*(given if isinstance(given, list) else [given]), "opsagent", label_for(mark)]
    return settings.fields | {
        "project": {"key": settings.project},
        "issuetype": {"id" if settings.issue_type.isdecimal() else "name": settings.issue_type},
        "summary": _summary(f"{document.title} · {parcel.report.scope.describe()}"),
        "description": _description(document, settings.is_cloud),
        "labels": labels,
    }


def _summary(text: str) -> str:
    cuts = (one_line(text, most) for most in range(_MAX_SUMMARY_LENGTH, 0, -1))
    return next(cut for cut in cuts if length(cut) <= _MAX_SUMMARY_LENGTH)


def _description(document: Document, is_cloud: bool) -> object:
    for shorter in ever_shorter(document):
        description = as_adf(shorter) if is_cloud else as_wiki(shorter)
        # With its structure, to be safe however Cloud counts.
        if length(json.dumps(description, ensure_ascii=False)) <= _MAX_DESCRIPTION_LENGTH:
            break
    return description
