"""Masks what is read from the store, which may have been saved under fewer rules or patterns.

The store itself stays as it was saved.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_plus

from opsagent.masking import map_strings
from opsagent.store.incidents import HistoryEntry

Mask = Callable[[str], str]

# Fields that hold opsagent's own ids and fixed words. A user's pattern must not break them.
_STRUCTURE = frozenset(
    {
        *("id", "trace_id", "trace_ids", "evidence", "trigger", "incident", "incidents", "key"),
        *("depends_on", "setting", "role", "product"),
        *("verdict", "kind", "signal", "subtype", "unit", "confidence", "urgency", "status"),
        *("rule", "excuse", "agent", "tool", "by", "level", "checked", "timezone", "zone"),
    }
)
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)")
_ENTRY_TEXTS = ("service", "question", "summary", "cause", "fix")


def masked_json(text: str, mask: Mask) -> str:
    """Mask a stored report, memory or group of alerts. With nothing to mask, return it as it is."""
    try:
        saved = json.loads(text)
    except ValueError:
        return mask(text)
    shown = _masked(saved, "", lru_cache(None)(mask))
    return text if shown == saved else json.dumps(shown, indent=2, ensure_ascii=False) + "\n"


def masked_entry(entry: HistoryEntry, mask: Mask) -> HistoryEntry:
    texts = {name: mask(text) for name in _ENTRY_TEXTS if (text := getattr(entry, name))}
    lists = {
        name: "\n".join(map(mask, getattr(entry, name).split("\n")))
        for name in ("services", "signs")
    }
    changes: dict[str, Any] = texts | lists
    return entry._replace(**changes)


def _masked(value: Any, field: str, mask: Mask) -> Any:
    if isinstance(value, list):
        return [_masked(item, field, mask) for item in value]
    if isinstance(value, dict):
        # The keys of labels are data, and may be the only sign of a secret.
        return map_strings(value, mask) if field == "labels" else _masked_record(value, mask)
    if not isinstance(value, str) or field in _STRUCTURE or _TIME.fullmatch(value):
        return value
    # A role's note is JSON inside its memory.
    return masked_json(value, mask) if field == "note" else mask(value)


def _masked_record(saved: dict[str, Any], mask: Mask) -> dict[str, Any]:
    shown = {field: _masked(value, field, mask) for field, value in saved.items()}
    # A link holds its query, encoded. With a part masked it would lead nowhere, so it goes whole.
    if isinstance(link := saved.get("link"), str):
        decoded = unquote_plus(link)
        is_clean = shown.get("query") == saved.get("query") and mask(decoded) == decoded
        shown["link"] = link if is_clean else None
    return shown
