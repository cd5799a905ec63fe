"""Where traces come from. A reader is imported only when it is used."""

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
_FIRST_KEY = r'\s*(?:\[\s*)?\{\s*"'
# Tempo's second API wraps its answer in "trace", and Jaeger's third in "result".
_OTLP = _FIRST_KEY + r'(?:(?:trace|result)"\s*:\s*\{\s*")?resource_?[sS]pans"\s*:'
_TEMPO = _FIRST_KEY + r'batches"\s*:\s*\[\s*\{\s*"(?:resource|(?:scope|instrumentation\w+)Spans)"'
_JAEGER = _FIRST_KEY + r'(?:data|total|limit|offset|errors|traceID|spans|processes|warnings)"\s*:'
_JAEGER_KEYS = ("spans", "spanID", "operationName", "startTime", "duration")
_JAEGER_EMPTY = r'\s*\{\s*"data"\s*:\s*(?:\[\s*\]|null)\s*(?:,[^{}]*"errors"[^{}]*)?\}\s*$'

SETTINGS = {"jaeger": ServerSettings, "tempo": ServerSettings}


class SpanFormat(Enum):
    TABLE = auto()
    JAEGER = auto()
    OTLP = auto()


def format_of(file: "DataFile") -> SpanFormat | None:
    """Log lines carry trace and span ids too, so those alone prove nothing."""
    opening = file.opening
    if not opening.lstrip().startswith(("{", "[")):
        named = "duration" in opening.lower()
        return SpanFormat.TABLE if named and file.has_columns(*COLUMNS) else None
    if re.match(_OTLP, opening) or re.match(_TEMPO, opening):
        return SpanFormat.OTLP
    if re.match(_JAEGER, opening) and (
        all(re.search(rf'"{key}"\s*:', opening) for key in _JAEGER_KEYS)
        or re.match(_JAEGER_EMPTY, opening)
    ):
        return SpanFormat.JAEGER
    return None


def live_feeds(setup: Setup) -> list[Feed[Trace]]:
    """One for each tenant, which needs no federation and lets one fail alone."""
    feeds: list[Feed[Trace]] = []
    if (jaeger := setup.settings("jaeger", ServerSettings)).url:
        from opsagent_traces.servers import JaegerFeed

        for tenant in jaeger.tenants or ("",):
            own = {"x-tenant": SecretStr(tenant)} if tenant else {}  # Jaeger's name for it
            server = jaeger.model_copy(update={"tenant": tenant, "headers": own | jaeger.headers})
            feeds.append(JaegerFeed(setup.json_api("Jaeger", server), tenant))
    if (tempo := setup.settings("tempo", ServerSettings)).url:
        from opsagent_traces.servers import TempoFeed

        for tenant in tempo.tenants or ("",):
            server = tempo.model_copy(update={"tenant": tenant})
            feeds.append(TempoFeed(setup.json_api("Tempo", server), tenant))
    return feeds


def reads(file: "DataFile") -> bool:
    return format_of(file) is not None


def file_feeds(files: Sequence["DataFile"]) -> list[Feed[Trace]]:
    """One feed for all, since a trace's spans may lie in several files."""
    if not files:
        return []
    from opsagent_traces.files import FileFeed

    return [FileFeed(files)]


def check(feeds: Sequence[Feed[Trace]], scope: Scope, context: Context) -> Iterable[Check]:
    from opsagent_traces.servers import check_feed

    return [found for feed in feeds for found in check_feed(feed, scope, context)]
