"""Reads changes from files, Grafana annotations and the demo, and parses their free text."""

import html
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from opsagent.plugin import ChangeKind, Context, Feed, ListFeed, Wanted, one_line
from opsagent_changes.model import ChangeRecord

if TYPE_CHECKING:
    from opsagent.plugin import DataFile, JsonApi, Simulation

_DEMO_FEED_NAME = "the demo's releases"

# Patterns for free text.
_KIND_WORDS = {
    ChangeKind.RELEASE: r"(?:re)?deploy\w*|release[ds]?|roll(?:ed|ing)?[ _-]?(?:out|back)"
    r"|upgraded?|revert(?:ed)?|hotfix|canary|version|image|发布|部署|回滚",
    ChangeKind.CONFIGURATION: r"(?:re)?config\w*|settings?|(?:feature[ _-]?)?flags?|配置",
    ChangeKind.SCALING: r"(?:auto)?scal(?:e[ds]?|ing)|replicas|扩容|缩容",
    ChangeKind.RESTART: r"restart\w*|reboot\w*|重启",
    ChangeKind.COMMIT: r"commit|merged?|push(?:ed)?",
}
_REMEDY = re.compile(
    r"(?i)(?<![a-z])(roll(ed|ing)?[ _-]?back|revert(ed|s)?|hot[ _-]?fix)(?![a-z])|回滚"
)
_VERSION = r"(?<![\w.])(?:v\d+(?:\.\d+)*|\d+(?:\.\d+)+)(?:[-+]\w+(?:\.\w+)*)*(?![\w%])"
_COUNT = r"(?<![\w.:-])\d+(?![\w:%]|\.\d)"
_COMMIT = re.compile(r"(?<![\w-])(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,40}(?![\w-])")
_BEFORE_OLD_VERSION = re.compile(r"(?i)\b(from|was|previous(ly)?|replac(es|ing))\W+(version\W+)?$")
_AFTER_OLD_VERSION = re.compile(r"\s*(->|=>|→|to\b)")
_UNIT_SUFFIX = re.compile(r"\s*(m?s|sec\w*|min\w*|h|hours?|[KMG]i?B)\b")

# Files of changes.
_TIME_FIELDS = ("time", "timestamp", "date")
_CHANGE_FIELDS = {"version", "previous", "commit"}
_OTHER_FIELDS = {"service", "kind", "description", "namespace", "author", "user"}
_KNOWN_FIELDS = {*_TIME_FIELDS, *_CHANGE_FIELDS, *_OTHER_FIELDS}
_TELEMETRY_FIELDS = {
    "line",
    "log",
    "msg",
    "level",
    "severity",
    "metric",
    "value",
    "span_id",
    "spanid",
}
_CHANGE_FILE_NAME = re.compile(r"(?i)(^|[-_./\\ ])(changes|deploys|deployments|releases)(?![a-z])")
_MAX_HEADER_LINES = 10
_OBJECT_START = re.compile(r"(?m)^[\[ \t]*+\{")
_ONE_LINE_OBJECT = re.compile(r"(?m)^[ \t]*+\{.*\},?[ \t\r]*+$")
# A version such as 1.10 is text, even where it is not quoted.
_JSON = json.JSONDecoder(parse_float=str, strict=False)

# Grafana.
_ANNOTATIONS_PATH = "/api/annotations"
_MAX_ANNOTATIONS = 1000
_SERVICE_TAG_KEYS = ("service", "service_name", "app", "application", "deployment", "component")
_MARKUP = re.compile(r"</?[A-Za-z][^<>]*>")


class ListedChanges(ListFeed[ChangeRecord]):
    """A list of changes that is taken to be complete, so it covers every service."""

    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        coverage = ChangeRecord(time=wanted.span.end, query=self.name)
        return [*super().read(wanted, context), coverage]


def demo_changes(shop: "Simulation") -> ListedChanges:
    records = (
        ChangeRecord(
            time=release.time,
            kind=ChangeKind.RESTART if release.version == release.previous else ChangeKind.RELEASE,
            service=release.service,
            version=release.version,
            previous=release.previous,
            query=_DEMO_FEED_NAME,
        )
        for release in shop.releases
    )
    return ListedChanges(_DEMO_FEED_NAME, records)


def is_change_file(file: "DataFile") -> bool:
    """Tell a list of changes from logs and metrics, which also have a time and a service."""
    fields = _json_fields(file.opening) or _csv_fields(file.opening)
    if "service" not in fields or fields.isdisjoint(_TIME_FIELDS) or fields & _TELEMETRY_FIELDS:
        return False
    name_matches = bool(_CHANGE_FILE_NAME.search(file.name))
    if fields <= _KNOWN_FIELDS:
        return name_matches or bool(fields & _CHANGE_FIELDS)
    if "message" in fields:
        return name_matches and bool(fields & {"previous", "commit"})
    return name_matches and bool(fields & {*_CHANGE_FIELDS, "kind"})


def read_changes(file: "DataFile") -> ListedChanges:
    records = []
    for item in _file_items(file):
        try:
            entry = _JSON.decode(item) if isinstance(item, str) else item
            records.append(_parse_change(file, entry))
        except json.JSONDecodeError:
            file.skip("it is not valid JSON")
        except (ValueError, RecursionError) as error:
            file.skip(error)
    return ListedChanges(file.name, records)


def _json_fields(opening: str) -> set[str]:
    """Return the keys of the first readable object, skipping comments and broken lines."""
    for start in islice(_OBJECT_START.finditer(opening), _MAX_HEADER_LINES):
        with suppress(ValueError, RecursionError):
            return {key.strip().lower() for key in _JSON.raw_decode(opening, start.end() - 1)[0]}
    return set()


def _csv_fields(opening: str) -> set[str]:
    for line in opening.split("\n", _MAX_HEADER_LINES)[:_MAX_HEADER_LINES]:
        cells = {cell.strip().strip('"').strip().lower() for cell in re.split(r"[,;\t|]", line)}
        if "service" in cells and not cells.isdisjoint(_TIME_FIELDS):
            return cells - {""}
    return set()


def _file_items(file: "DataFile") -> Iterator[Any]:
    """Return the file's entries, line by line if possible so that a broken line spoils no other."""
    if not _json_fields(file.opening):
        fields = _csv_fields(file.opening)
        return file.rows(next(name for name in _TIME_FIELDS if name in fields), "service")
    if file.opening.lstrip().startswith("[") or not _ONE_LINE_OBJECT.search(file.opening):
        return file.json_items()
    lines = (line.strip().removesuffix(",") for line in file.lines())
    return (line for line in lines if not line.startswith(("#", "//", "```")))


def _parse_change(file: "DataFile", item: object) -> ChangeRecord:
    if not isinstance(item, dict):
        raise ValueError("it is not a JSON object")
    fields = {
        key.strip().lower(): str(value).strip() for key, value in item.items() if value is not None
    }
    if not fields.get("service"):
        raise ValueError("it names no service")
    kind = kind_in(kind_text) if (kind_text := fields.get("kind")) else ChangeKind.RELEASE
    if not kind:
        raise ValueError(
            f"the kind {one_line(kind_text or '', 40)!r} is none of {', '.join(ChangeKind)}"
        )
    return ChangeRecord(
        time=file.time(next((fields[name] for name in _TIME_FIELDS if name in fields), "")),
        kind=kind,
        service=fields["service"],
        namespace=fields.get("namespace", ""),
        version=fields.get("version") or None,
        previous=fields.get("previous") or None,
        commit=fields.get("commit") or None,
        description=fields.get("description") or fields.get("message", ""),
        remedy=is_remedy(kind_text),
        witness=file.name,
        query=f"{file.name}, line {file.line}",
    )


@dataclass
class GrafanaChanges(Feed[ChangeRecord]):
    """Changes that people and pipelines recorded as Grafana annotations."""

    api: "JsonApi"
    tags: Sequence[str]  # if empty, an annotation's own words must show that it is a change
    namespaces: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.name = self.api.name

    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        span = wanted.span
        params: dict[str, Any] = {
            "from": math.floor(span.start * 1000),
            "to": math.ceil(span.end * 1000),
            "type": "annotation",
            "limit": _MAX_ANNOTATIONS,
        }
        if self.tags:
            params |= {"tags": list(self.tags), "matchAny": "true"}
        items = self.api.get(_ANNOTATIONS_PATH, params, context)
        with self.api.reading():
            if not isinstance(items, list):
                raise TypeError("annotations come as a list")
            url = self.api.url(_ANNOTATIONS_PATH, params)
            changes = [self._parse_annotation(item, url) for item in items]
        if len(items) >= _MAX_ANNOTATIONS:
            text = f"{self.name} gave only its newest {_MAX_ANNOTATIONS:,} annotations."
            context.note_gap(f"{text} Set changes.tags.", partial=True)
        # Grafana also returns region annotations that began before the span and overlap it.
        return [change for change in changes if change and span.start <= change.time <= span.end]

    def _parse_annotation(self, item: Mapping[str, Any], query: str) -> ChangeRecord | None:
        time = float(item["time"]) / 1000
        if item.get("alertId") or item.get("newState"):
            return None
        text = html.unescape(_MARKUP.sub(" ", str(item.get("text") or "")))
        tags = [str(tag).strip() for tag in item.get("tags") or ()]
        pairs = [re.split(r"\s*[:=]\s*", tag, maxsplit=1) for tag in tags]
        tag_values = {pair[0].lower(): pair[1] for pair in pairs if len(pair) == 2}
        bare_tags = [pair[0] for pair in pairs if len(pair) == 1]
        kind_words = [tag_values.get(key, "") for key in ("kind", "type", "event")]
        # A tag of several words, such as config-server, is more likely a service's name.
        kind_words += [tag for tag in bare_tags if tag.isalpha()]
        kind = next(filter(None, map(kind_in, [*kind_words, text, *self.tags])), None)
        if self.namespaces and tag_values.get("namespace") not in (None, *self.namespaces):
            return None
        if not (kind or self.tags or "version" in tag_values):
            return None
        kind = kind or ChangeKind.RELEASE
        version, previous = versions_in(" ".join([text, *bare_tags]), kind)
        return ChangeRecord(
            time=time,
            kind=kind,
            service=next((tag_values[key] for key in _SERVICE_TAG_KEYS if tag_values.get(key)), ""),
            namespace=tag_values.get("namespace", ""),
            hints=tuple(bare_tags),
            version=tag_values.get("version") or version,
            previous=tag_values.get("previous") or previous,
            commit=tag_values.get("commit") or _commit_in(text),
            description=text.strip(),
            remedy=is_remedy(*kind_words),
            witness="Grafana",
            query=query,
        )


def kind_in(text: str) -> ChangeKind | None:
    """Return the kind of change that `text` mentions first."""
    mentions = [
        (match.start(), kind)
        for kind, words in _KIND_WORDS.items()
        if (match := re.search(rf"(?<![a-z])(?:{words})(?![a-z])", text.lower()))
    ]
    return min(mentions)[1] if mentions else None


def is_remedy(*texts: str | None) -> bool:
    """Return whether any of the texts mentions a rollback, a revert or a hotfix."""
    return any(_REMEDY.search(text or "") for text in texts)


def versions_in(text: str, kind: ChangeKind) -> tuple[str | None, str | None]:
    """Return the new and the old version in `text`. For scaling, these are replica counts."""
    new = old = None
    for match in re.finditer(_COUNT if kind is ChangeKind.SCALING else _VERSION, text):
        if _UNIT_SUFFIX.match(text, match.end()):
            continue
        before = text[: match.start()][-40:]
        if _BEFORE_OLD_VERSION.search(before) or _AFTER_OLD_VERSION.match(text, match.end()):
            old = old or match[0]
        else:
            new = new or match[0]
    # In "deployed 1.2 to production", no version follows the "to", so 1.2 is the new one.
    if old and not new and not re.search(r"(?i)\bfrom\b", text):
        return old, None
    return new, old


def _commit_in(text: str) -> str | None:
    return match[0] if (match := _COMMIT.search(text)) else None
