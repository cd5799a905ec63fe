"""A span as a format gives it, and what its attributes mean."""

from collections.abc import Mapping
from sys import intern
from typing import Any, NamedTuple

from opsagent.plugin import one_line
from opsagent_traces.trace import SpanKind

# What taking apart JSON of another shape raises.
MISSHAPEN = (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError)
UNNAMED = "unknown_service"  # OpenTelemetry's name for a service that gave none

_EARLIEST, _LATEST = 1e8, 1e10  # Unix seconds; anything else is a clock that was never set
_MAX_NAME_LENGTH = 200  # some operations are whole SQL statements
_KINDS = {kind.value: kind for kind in SpanKind} | {
    "1": SpanKind.INTERNAL,
    "2": SpanKind.SERVER,
    "3": SpanKind.CLIENT,
    "4": SpanKind.PRODUCER,
    "5": SpanKind.CONSUMER,
}
_HOSTS = ("server.address", "net.peer.name", "peer.hostname")
_SYSTEMS = ("db.system.name", "db.system", "db.type", "messaging.system")
_DATABASES = ("db.namespace", "db.name", "db.instance")
_HTTP_STATUS = ("http.response.status_code", "http.status_code")

Tags = Mapping[str, Any]


class RawSpan(NamedTuple):
    trace: str
    id: str
    parent: str  # empty for none
    service: str
    operation: str
    start: float
    seconds: float
    failed: bool | None = None
    kind: SpanKind = SpanKind.UNKNOWN
    peer: str = ""
    namespace: str = ""


class SpanBatch(NamedTuple):
    spans: list[RawSpan]
    problems: list[str]  # one for each span that could not be read


def problem_of(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"a span has no {one_line(str(error.args[0]), 40)}"
    return one_line(str(error), 100) if isinstance(error, ValueError) else "this is not a span"


def name_of(value: object) -> str:
    """Shared between spans, as there are few names and many spans."""
    if isinstance(value, str):
        return intern(value[:_MAX_NAME_LENGTH])
    return str(value).removesuffix(".0") if isinstance(value, (int, float)) else ""


def required(found: str, what: str) -> str:
    if not found:
        raise ValueError(f"a span has no {what}")
    return found


def instant(seconds: float) -> float:
    if not _EARLIEST <= seconds < _LATEST:
        raise ValueError("a span's start is not a date and time")
    return seconds


def kind_of(value: object) -> SpanKind:
    """From a name in any case, or OTLP's name or number."""
    name = name_of(value).strip().lower().removeprefix("span_kind_")
    return _KINDS.get(name, SpanKind.UNKNOWN)


def is_error(status: object) -> bool:
    """Of an OpenTelemetry status code, by name or number."""
    return name_of(status).upper() in ("2", "ERROR", "STATUS_CODE_ERROR")


def has_failed(tags: Tags, kind: SpanKind, status: object = None) -> bool:
    code = _first(tags, _HTTP_STATUS)
    if code.startswith("4") and kind is SpanKind.SERVER:  # the caller's mistake
        return False
    # Zipkin's error tag holds a message, which may be empty.
    flagged = "error" in tags and name_of(tags["error"]).lower() not in ("false", "0")
    return flagged or code.startswith("5") or is_error(status or tags.get("otel.status_code"))


def peer_of(tags: Tags, kind: SpanKind) -> str:
    """A name where there is one, as addresses change from pod to pod."""
    if kind in (SpanKind.SERVER, SpanKind.CONSUMER) or not tags:
        return ""
    if named := _first(tags, ("peer.service", "service.peer.name")):
        return named
    system, database = _first(tags, _SYSTEMS), _first(tags, _DATABASES)
    if system or database:
        return name_of("/".join(filter(None, (system, database))))
    return _first(tags, _HOSTS) if kind in (SpanKind.CLIENT, SpanKind.PRODUCER) else ""


def namespace_of(*tag_sets: Tags) -> str:
    for tags in tag_sets:
        if "k8s.namespace.name" in tags:
            return name_of(tags["k8s.namespace.name"])
    return ""


def _first(tags: Tags, keys: tuple[str, ...]) -> str:
    for key in keys:
        if value := tags.get(key):
            return name_of(value)
    return ""
