"""Changes that people and pipelines noted as Grafana annotations."""

import html
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opsagent.plugin import ChangeKind, Context, Feed, Wanted
from opsagent_changes.record import ChangeRecord
from opsagent_changes.wording import commit_in, is_remedy, kind_in, versions_in

if TYPE_CHECKING:
    from opsagent.plugin import JsonApi

_PATH, _MAX = "/api/annotations", 1000
_SERVICE_KEYS = ("service", "service_name", "app", "application", "deployment", "component")
_MARKUP = re.compile(r"</?[A-Za-z][^<>]*>")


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
