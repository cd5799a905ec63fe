"""Splits a JSON, logfmt or plain log entry into its level, its message and its details."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from opsagent.analysis.logs.access import route_of, status_before_request
from opsagent.analysis.logs.layouts import split_level_prefix
from opsagent.analysis.logs.levels import (
    FAILED_REQUEST,
    Level,
    Marker,
    find_marker,
)
from opsagent.util.text import printable

_MESSAGE_KEYS = (
    *("msg", "message", "Message", "MESSAGE", "@message", "@m", "@mt"),
    *("event", "body", "Body", "short_message"),
)
_ERROR_KEYS = ("error", "err", "error.message", "exception.message")
_TRACE_KEYS = (
    *("stack_trace", "stacktrace", "stackTrace", "stack", "traceback", "exc_info", "@x"),
    *("exception", "Exception", "error.stack_trace", "error.stack", "exception.stacktrace"),
)
_STATUS_KEYS = ("status", "status_code", "statusCode", "http.status_code", "response_code")
_TYPE_KEYS = ("type", "class", "name", "kind")
_FAILURE_KEYS = frozenset(_ERROR_KEYS + _TRACE_KEYS)
_LOGFMT_PAIR = re.compile(r'(?<!\S)([\w.@-]++)=("(?>(?:[^"\\]++|\\.)*)"|\S*+)')
_TIME = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ][\d ]|\d)\d:\d\d:\d\d(?:[.,]\d++)?(?:Z|[ ]?[-+]\d\d:?\d\d)?"
_LEADING_TIME = re.compile(rf"\[?{_TIME}\]?[ \t]++")
_REDIS_HEADER = re.compile(r"\d++:[MCSX] \d\d \w{3} \d{4} [\d:.]++ [-.*#] ")
_KLOG_HEADER = re.compile(r"\d{4} [\d:.]++ ++\d++ \S+?\] ")
_SPRING_HEADER = re.compile(r"(?: ++\[[^]]*+\])? *+\d*+ --- (?>(?:\[[^]]*+\] ++)*)\S++ ++: ")
_HEADER_CONTEXT = rf"""
    (?:
        (?:\[{_TIME}\]|{_TIME})
        # A thread, a logger or ids; but `[checkout] failed` and `[id: 7] lost` are messages.
      | [\[(](?:main|Server|(?=[A-Za-z_-]*+[\d.,=])(?>(?:[\w.,=@\#$/ -]|:(?!\ )){{1,120}}))[\])]
      | \[?(?i:trace|span|request|correlation)[_.-]?(?i:id)[=:]\ ?[\w-]*+\]?
      | \d++\#\d++:(?:\ \*\d++)?                 # nginx's process and connection
      | <\d++\.\d++\.\d++>                       # Erlang's process
      | [\w./-]++(?:(?<=\.go|\.py|\.rs|\.js)|(?<=\.java)):\d++:?  # the caller
      | (?:-{{1,2}}|[|:>])
    )[ \t]++
"""
_LOGGER = r"""
    (?:
        [A-Za-z][\w$]*+\.[\w.$\[\]/]++(?:\#\d++|(?::\w++){0,2}(?=\ ++[-:|]\ ))
      | (?>(?:[a-z]\w*+\.){2,})[A-Z][\w$]*+(?<!Exception)(?<!Error):?
      | (?:[a-z_]++|(?>(?:[A-Z][a-z]++){2,}))(?=\ ++-\ )
      | in\ \w++:                                # Flask
      | [\w.-]++(?=\t[^{])                       # zap
    )[ \t]++
"""
# Matches everything between the level and the message.
_HEADER_REST = re.compile(
    rf"""
    (?: :[\w.]++:(?!\d) | \[\d++\] | /[\w-]++\] | \ *+[\]>|:] )? [ \t]*+
    (?>(?:{_HEADER_CONTEXT})*) (?:{_LOGGER})? (?>(?:{_HEADER_CONTEXT})*)
    """,
    re.VERBOSE,
)
_FAILED_REQUEST = re.compile(rf"{FAILED_REQUEST}(?: [A-Z][A-Z,]*+\b)?", re.ASCII)  # Envoy's flags
# A query, or the end of a long path, would push the status out of the template.
_REST_OF_TARGET = re.compile(r'^("\w++ [^ ?"]{0,80}+)[^ "]*+')
# nginx ends each error with the request's context, of which only the upstream says what failed.
_NGINX_CONTEXT = re.compile(r', client: \S++ server: .*?(?:, upstream: "(?:\w++://)?([^/"]++).*)?$')
_SENTENCE = re.compile(r"(?:^| )[A-Za-z][a-z]++ [a-z]++ $")


class Entry(NamedTuple):
    level: Level
    message: str
    # Text that may hold a stack trace: the message's other lines, and fields like `stack_trace`.
    details: str = ""


def parse_entry(text: str, marker: Marker) -> Entry:
    """Split a log entry into its level, its message and its details. `text` must be printable."""
    if unprefixed := split_level_prefix(text):
        text, marker = unprefixed
    first, _, rest = text.partition("\n")
    fields = _structured_fields(first, marker)
    if fields is None:
        return Entry(marker.level, _plain_message(first, marker), rest)
    if not marker.is_field and isinstance(wrapped := fields.get("log"), str):
        wrapped = printable(wrapped)
        return parse_entry(wrapped, find_marker(wrapped))

    fields = _with_nested_message(fields)
    whole = printable(_first_text(fields, _MESSAGE_KEYS)).strip()
    if whole.startswith('{"') or (_LEADING_TIME.match(whole) and _FAILURE_KEYS.isdisjoint(fields)):
        inner = find_marker(whole)  # the message is a log line itself
        return parse_entry(whole, inner)._replace(level=inner.level or marker.level)
    message, _, more = (whole or route_of(first)).partition("\n")
    details = [more, rest]
    # Otherwise a failed request would share its template with the successful ones.
    statuses = (str(fields[key]) for key in _STATUS_KEYS if key in fields)
    if message and (failed := [s for s in statuses if len(s) == 3 and "400" <= s <= "599"]):
        message += f" status={failed[0]}"
    if message and str(fields.get("success")).lower() == "false":
        message += " success=false"
    if message and (code := fields.get("grpc.code", "OK")) != "OK":
        message += f" code={printable(str(code))[:30]}"
    if not _FAILURE_KEYS.isdisjoint(fields):
        error = printable(_error_text(fields)).strip().partition("\n")[0]
        if error not in message:
            message = f"{message}: {error}" if message else error
        details += map(printable, _trace_fields(fields))
    return Entry(marker.level, message or first.strip(), "\n".join(filter(None, details)))


def _structured_fields(line: str, marker: Marker) -> Mapping[str, object] | None:
    """Return the fields of a JSON or logfmt line, or None if the line is plain text."""
    if line.startswith("{"):
        return _json_object(line)
    if marker.level and not marker.is_field:
        return None
    if -1 < (brace := line.find('{"')) < marker.start:  # a runtime's prefix, then JSON
        return _json_object(line[brace:])
    if "msg=" in line or "message=" in line:
        pairs = {key: _unquoted(value) for key, value in _LOGFMT_PAIR.findall(line)}
        # Without a level, only a line that opens with a pair is logfmt and not a sentence.
        if marker.is_field or _LOGFMT_PAIR.match(line):
            return pairs
    return None


def _with_nested_message(fields: Mapping[str, object]) -> Mapping[str, object]:
    """If the message is in an inner object, as in an export's envelope, add that one's fields."""
    objects = [fields]
    for candidate in objects:
        if _first_text(candidate, _MESSAGE_KEYS):
            return fields if candidate is fields else {**fields, **candidate}
        inner = (value for key, value in candidate.items() if key not in _FAILURE_KEYS)
        objects += [value for value in inner if isinstance(value, dict)]
    return fields


def _json_object(text: str) -> Mapping[str, object] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _unquoted(value: str) -> str:
    if not value.startswith('"'):
        return value
    # Only these escapes: decoding `\u` could spell out a secret that masking did not see.
    text = value[1:].removesuffix('"')
    return text.replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\"", '"')


def _first_text(fields: Mapping[str, object], keys: tuple[str, ...]) -> str:
    for key in keys:
        value = fields.get(key)
        if value and isinstance(value, str):
            return value
    return ""


def _error_text(fields: Mapping[str, object]) -> str:
    for key in _ERROR_KEYS:
        value = fields.get(key)
        if isinstance(value, dict):
            value = _first_text(value, _MESSAGE_KEYS)
        if isinstance(value, str) and value not in ("", "<nil>", "null"):
            return "" if value.startswith("Traceback (") else value
    return ""


def _trace_fields(fields: Mapping[str, object]) -> Iterator[str]:
    """Yield the fields that may hold a trace, fullest last, as the last exception is the cause."""
    for key in _ERROR_KEYS + _TRACE_KEYS:
        value = fields.get(key)
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            yield "\n".join(part for part in value if isinstance(part, str))
        elif isinstance(value, dict):
            if name := _first_text(value, _TYPE_KEYS):
                yield f"{name}: {_first_text(value, _MESSAGE_KEYS)}"
            yield _first_text(value, _TRACE_KEYS)


def _plain_message(line: str, marker: Marker) -> str:
    """Return a plain line without its header, such as the time, level, thread and logger."""
    if marker.level and not marker.end and (access := _FAILED_REQUEST.match(line)):
        # The client, the sizes and the user agent vary, and say nothing of the failure.
        return _REST_OF_TARGET.sub(r"\1", access[0][access[0].index('] "') + 2 :])
    if not marker.level and (status := status_before_request(line)):
        return f"status={status} {route_of(line)}"
    start = 0
    if line.startswith("panic: ", marker.start):  # the word is the message, and not just a level
        start = marker.start
    elif marker.end and not marker.is_field and not _SENTENCE.search(line, 0, marker.start):
        header = (
            _SPRING_HEADER.match(line, marker.end)
            or _KLOG_HEADER.match(line, marker.end)
            or _HEADER_REST.match(line, marker.end)
        )
        start = header.end() if header else marker.end
    elif time := _LEADING_TIME.match(line) or _REDIS_HEADER.match(line):
        start = time.end()
    message = line[start:].strip() or line.strip()
    return _NGINX_CONTEXT.sub(_upstream_only, message) if ", client: " in message else message


def _upstream_only(context: re.Match[str]) -> str:
    return f" … upstream: {context[1]}" if context[1] else ""
