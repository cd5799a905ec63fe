"""Reads what Jira answers."""

import json
import re
from typing import Any

from opsagent.http.errors import HttpReply


def ticket_key(issue: object) -> str | None:
    key = issue.get("key") if isinstance(issue, dict) else None
    return key if isinstance(key, str) and re.fullmatch(r"\w{1,80}-\d{1,18}", key) else None


def parsed(reply: HttpReply) -> dict[str, Any]:
    try:
        answer = json.loads(reply.opening)
    except (ValueError, RecursionError):
        return {}
    return answer if isinstance(answer, dict) else {}


def field_errors(reply: HttpReply) -> dict[str, Any]:
    errors = parsed(reply).get("errors")
    return errors if isinstance(errors, dict) else {}


def complaints(reply: HttpReply) -> list[str]:
    general = parsed(reply).get("errorMessages")
    by_field = [f"{name}: {text}" for name, text in field_errors(reply).items()]
    return [*map(str, general if isinstance(general, list) else []), *by_field]


def refuses_login(reply: HttpReply) -> bool:
    """Jira may go on as if nobody had logged in, so that a search finds nothing, with a 200."""
    reason = reply.headers.get("x-seraph-loginreason", "")
    return reply.status == 401 or bool(re.search("AUTHENTICAT(ED_FAILED|ION_DENIED)", reason))
