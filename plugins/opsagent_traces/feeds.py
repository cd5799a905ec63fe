"""Creates the feeds for Jaeger, Tempo and files. Each reader is imported only when it is used."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

from pydantic import SecretStr

from opsagent.plugin import Check, Context, Feed, Scope, ServerSettings, Setup
from opsagent_traces.model import Trace

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

COLUMNS = ("trace_id", "span_id", "parent_id", "service", "operation", "start", "duration_seconds")
# The seconds in one unit of each duration column. A plain `duration` needs units in its cells.
DURATION_COLUMNS = {
    form.format(unit): seconds
    for unit, seconds in (("seconds", 1), ("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9))
    for form in ("duration_{}", "duration{}", "duration_({})")
}
_SYNONYMS = {
    "trace_id": ("traceid", "trace.id"),
    "span_id": ("spanid", "span.id"),
    "parent_id": ("parentid", "parent.id", "parent_span_id", "parentspanid"),
    "service": ("service_name", "servicename", "service.name"),
    "operation": ("operation_name", "operationname", "span_name", "spanname", "name"),
    "start": ("start_time", "starttime", "timestamp", "time"),
    "duration_seconds": (*DURATION_COLUMNS, "duration"),
}
_OPEN = r'\s*(?:\[\s*)?\{\s*"'  # the start of a JSON document, up to its first key
# Tempo's second API wraps its answer in "trace", and Jaeger's third in "result".
_OTLP_START = _OPEN + r'(?:(?:trace|result)"\s*:\s*\{\s*")?resource_?[sS]pans"\s*:'
_TEMPO_START = _OPEN + r'batches"\s*:\s*\[\s*\{\s*"(?:resource|(?:scope|instrumentation\w+)Spans)"'
_JAEGER_START = _OPEN + r'(?:data|total|limit|offset|errors|traceID|spans|processes|warnings)"\s*:'
_JAEGER_KEYS = ("spans", "spanID", "operationName", "startTime", "duration")
_JAEGER_EMPTY = r'\s*\{\s*"data"\s*:\s*(?:\[\s*\]|null)\s*(?:,[^{}]*"errors"[^{}]*)?\}\s*$'

SETTINGS = {"jaeger": ServerSettings, "tempo": ServerSettings}


class SpanFormat(Enum):
    TABLE = auto()
    JAEGER = auto()
    OTLP = auto()


def format_of(file: "DataFile") -> SpanFormat | None:
    """Detect the format from the file's start. Ids are not enough, as log lines have them too."""
    opening = file.opening
    if not opening.lstrip().startswith(("{", "[")):
        has_duration = "duration" in opening.lower()
        return SpanFormat.TABLE if has_duration and span_columns(file) else None
    if re.match(_OTLP_START, opening) or re.match(_TEMPO_START, opening):
        return SpanFormat.OTLP
    if re.match(_JAEGER_START, opening) and (
        all(re.search(rf'"{key}"\s*:', opening) for key in _JAEGER_KEYS)
        or re.match(_JAEGER_EMPTY, opening)
    ):
        return SpanFormat.JAEGER
    return None


def span_columns(file: "DataFile") -> list[str]:
    """Return the file's name for each of `COLUMNS`, or nothing if one is missing."""
    found: list[str] = []
    for column in COLUMNS:
        names = (name for name in (column, *_SYNONYMS[column]) if file.has_columns(*found, name))
        if not (name := next(names, None)):
            return []
        found.append(name)
    return found


def live_feeds(setup: Setup) -> list[Feed[Trace]]:
    """Return a feed for each server and tenant, so no federation is needed and each fails alone."""
    feeds: list[Feed[Trace]] = []
    if (jaeger := setup.settings("jaeger", ServerSettings)).url:
        from opsagent_traces.jaeger import JaegerFeed

        for tenant in jaeger.tenants or ("",):
            header = {"x-tenant": SecretStr(tenant)} if tenant else {}
            update = {"tenant": tenant, "headers": header | jaeger.headers}
            server = jaeger.model_copy(update=update)
            feeds.append(JaegerFeed(setup.json_api("Jaeger", server), tenant))
    if (tempo := setup.settings("tempo", ServerSettings)).url:
        from opsagent_traces.tempo import TempoFeed

        for tenant in tempo.tenants or ("",):
            server = tempo.model_copy(update={"tenant": tenant})
            feeds.append(TempoFeed(setup.json_api("Tempo", server), tenant))
    return feeds


def is_span_file(file: "DataFile") -> bool:
    return format_of(file) is not None


def file_feeds(files: Sequence["DataFile"]) -> list[Feed[Trace]]:
    """Return one feed for all the files, since a trace's spans may lie in several."""
    if not files:
        return []
    from opsagent_traces.files import FileFeed

    return [FileFeed(files)]


def check_feeds(feeds: Sequence[Feed[Trace]], scope: Scope, context: Context) -> Iterable[Check]:
    from opsagent_traces.servers import check_feed

    return [check for feed in feeds for check in check_feed(feed, scope, context)]
