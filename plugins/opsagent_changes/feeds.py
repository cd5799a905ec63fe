"""Changes from files and from Grafana annotations."""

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

_DEMO = "the demo's releases"

_KINDS = {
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
_FORMERLY = re.compile(r"(?i)\b(from|was|previous(ly)?|replac(es|ing))\W+(version\W+)?$")
_ARROW = re.compile(r"\s*(->|=>|→|to\b)")
_A_MEASURE = re.compile(r"\s*(m?s|sec\w*|min\w*|h|hours?|[KMG]i?B)\b")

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

_PATH, _MAX = "/api/annotations", 1000
_SERVICE_KEYS = ("service", "service_name", "app", "application", "deployment", "component")
_MARKUP = re.compile(r"</?[A-Za-z][^<>]*>")


class ListedChanges(ListFeed[ChangeRecord]):
    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        sees_all = ChangeRecord(time=wanted.span.end, query=self.name)
        return [*super().read(wanted, context), sees_all]


def demo_changes(shop: "Simulation") -> ListedChanges:
    records = (
        ChangeRecord(
            time=release.time,
            kind=ChangeKind.RESTART if release.version == release.previous else ChangeKind.RELEASE,
            service=release.service,
            version=release.version,
            previous=release.previous,
            query=_DEMO,
        )
        for release in shop.releases
    )
    return ListedChanges(_DEMO, records)


def kind_in(text: str) -> ChangeKind | None:
    """That of the first word that names one."""
    found = [
        (match.start(), kind)
        for kind, words in _KINDS.items()
        if (match := re.search(rf"(?<![a-z])(?:{words})(?![a-z])", text.lower()))
    ]
    return min(found)[1] if found else None


def is_remedy(*texts: str | None) -> bool:
    return any(_REMEDY.search(text or "") for text in texts)


def versions_in(text: str, kind: ChangeKind) -> tuple[str | None, str | None]:
    """The new one and the old one; of scaling, the numbers of replicas."""
    new = old = None
    for match in re.finditer(_COUNT if kind is ChangeKind.SCALING else _VERSION, text):
        if _A_MEASURE.match(text, match.end()):
            continue
        if _FORMERLY.search(text[: match.start()][-40:]) or _ARROW.match(text, match.end()):
            old = old or match[0]
        else:
            new = new or match[0]
    # In "deployed 1.2 to production", nothing follows the "to".
    if old and not new and not re.search(r"(?i)\bfrom\b", text):
        return old, None
    return new, old


def commit_in(text: str) -> str | None:
    return match[0] if (match := _COMMIT.search(text)) else None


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


@dataclass
class Annotations(Feed[ChangeRecord]):
    api: "JsonApi"
    tags: Sequence[str]  # with none, an annotation must say in words that it is a change
    namespaces: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.name = self.api.name

    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        span = wanted.span
        params: dict[str, Any] = {
            "from": math.floor(span.start * 1000),
            "to": math.ceil(span.end * 1000),
            "type": "annotation",
            "limit": _MAX,
        }
        if self.tags:
            params |= {"tags": list(self.tags), "matchAny": "true"}
        items = self.api.get(_PATH, params, context)
        with self.api.reading():
            if not isinstance(items, list):
                raise TypeError("annotations come as a list")
            found = [self._change(item, self.api.url(_PATH, params)) for item in items]
        if len(items) >= _MAX:
            text = f"{self.name} gave only its newest {_MAX:,} annotations. Set changes.tags."
            context.note_gap(text, partial=True)
        # Grafana also gives a region that began earlier and reaches into the span.
        return [one for one in found if one and span.start <= one.time <= span.end]

    def _change(self, item: Mapping[str, Any], query: str) -> ChangeRecord | None:
        time = float(item["time"]) / 1000
        if item.get("alertId") or item.get("newState"):
            return None
        text = html.unescape(_MARKUP.sub(" ", str(item.get("text") or "")))
        tags = [str(tag).strip() for tag in item.get("tags") or ()]
        pairs = [re.split(r"\s*[:=]\s*", tag, maxsplit=1) for tag in tags]
        keyed = {pair[0].lower(): pair[1] for pair in pairs if len(pair) == 2}
        plain = [pair[0] for pair in pairs if len(pair) == 1]
        said = [keyed.get("kind", ""), keyed.get("type", ""), keyed.get("event", "")]
        # A tag of several words, such as config-server, is more likely a service's name.
        said += [tag for tag in plain if tag.isalpha()]
        kind = next(filter(None, map(kind_in, [*said, text, *self.tags])), None)
        if self.namespaces and keyed.get("namespace") not in (None, *self.namespaces):
            return None
        if not (kind or self.tags or "version" in keyed):
            return None
        kind = kind or ChangeKind.RELEASE
        version, previous = versions_in(" ".join([text, *plain]), kind)
        return ChangeRecord(
            time=time,
            kind=kind,
            service=next((keyed[key] for key in _SERVICE_KEYS if keyed.get(key)), ""),
            namespace=keyed.get("namespace", ""),
            hints=tuple(plain),
            version=keyed.get("version") or version,
            previous=keyed.get("previous") or previous,
            commit=keyed.get("commit") or commit_in(text),
            description=text.strip(),
            remedy=is_remedy(*said),
            witness="Grafana",
            query=query,
        )
