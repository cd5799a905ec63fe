"""A list of changes given to --from, as CSV or JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from opsagent.plugin import ChangeKind, one_line
from opsagent_changes.listed import ListedChanges
from opsagent_changes.record import ChangeRecord
from opsagent_changes.wording import is_remedy, kind_in

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

_TIMES = ("time", "timestamp", "date")
_OF_A_CHANGE = {"version", "previous", "commit"}
_KNOWN = {*_TIMES, *_OF_A_CHANGE, "service", "kind", "description", "namespace", "author", "user"}
_OF_TELEMETRY = {"line", "log", "msg", "level", "severity", "metric", "value", "span_id", "spanid"}
_NAMED_SO = re.compile(r"(?i)(^|[-_./\\ ])(changes|deploys|deployments|releases)(?![a-z])")
_LINES_FOR_A_HEADER = 10
_OPENS_AN_OBJECT = re.compile(r"(?m)^[\[ \t]*+\{")
_WHOLE_OBJECT = re.compile(r"(?m)^[ \t]*+\{.*\}[ \t\r]*+$")
# A version such as 1.10 is text, even where it is not quoted.
_JSON = json.JSONDecoder(parse_float=str, strict=False)


def lists_changes(file: "DataFile") -> bool:
    """Logs and metrics have a time and a service too, and often a version."""
    fields = _json_fields(file.opening) or _csv_fields(file.opening)
    if "service" not in fields or fields.isdisjoint(_TIMES) or fields & _OF_TELEMETRY:
        return False
    named_so = bool(_NAMED_SO.search(file.name))
    if fields <= _KNOWN:
        return named_so or bool(fields & _OF_A_CHANGE)
    if "message" in fields:
        return named_so and bool(fields & {"previous", "commit"})
    return named_so and bool(fields & {*_OF_A_CHANGE, "kind"})


def read_changes(file: "DataFile") -> ListedChanges:
    records = []
    for item in _items(file):
        try:
            records.append(_record(file, _JSON.decode(item) if isinstance(item, str) else item))
        except json.JSONDecodeError:
            file.skip("it is not valid JSON")
        except (ValueError, RecursionError) as error:
            file.skip(error)
    return ListedChanges(file.name, records)


def _json_fields(opening: str) -> set[str]:
    """Of the first object that can be read, which may stand below a comment or a broken line."""
    for start in islice(_OPENS_AN_OBJECT.finditer(opening), _LINES_FOR_A_HEADER):
        with suppress(ValueError, RecursionError):
            return {key.strip().lower() for key in _JSON.raw_decode(opening, start.end() - 1)[0]}
    return set()


def _csv_fields(opening: str) -> set[str]:
    for line in opening.split("\n", _LINES_FOR_A_HEADER)[:_LINES_FOR_A_HEADER]:
        cells = {cell.strip().strip('"').strip().lower() for cell in re.split(r"[,;\t|]", line)}
        if "service" in cells and not cells.isdisjoint(_TIMES):
            return cells - {""}
    return set()


def _items(file: "DataFile") -> Iterator[Any]:
    """Line by line where that is possible, so that a broken line costs only itself."""
    if not _json_fields(file.opening):
        fields = _csv_fields(file.opening)
        return file.rows(next(name for name in _TIMES if name in fields), "service")
    if file.opening.lstrip().startswith("[") or not _WHOLE_OBJECT.search(file.opening):
        return file.json_items()
    return (line for line in file.lines() if not line.lstrip().startswith(("#", "//", "```")))


def _record(file: "DataFile", item: object) -> ChangeRecord:
    if not isinstance(item, dict):
        raise ValueError("it is not a JSON object")
    fields = {
        key.strip().lower(): str(value).strip() for key, value in item.items() if value is not None
    }
    if not fields.get("service"):
        raise ValueError("it names no service")
    kind = kind_in(written) if (written := fields.get("kind")) else ChangeKind.RELEASE
    if not kind:
        raise ValueError(
            f"the kind {one_line(written or '', 40)!r} is none of {', '.join(ChangeKind)}"
        )
    return ChangeRecord(
        time=file.time(next((fields[name] for name in _TIMES if name in fields), "")),
        kind=kind,
        service=fields["service"],
        namespace=fields.get("namespace", ""),
        version=fields.get("version") or None,
        previous=fields.get("previous") or None,
        commit=fields.get("commit") or None,
        description=fields.get("description") or fields.get("message", ""),
        remedy=is_remedy(written),
        witness=file.name,
        query=f"{file.name}, line {file.line}",
    )
