"""Fills in the catalogue's query templates, in the spelling that one server uses."""

import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from opsagent.sources.identity.spellings import POD_SUFFIX
from opsagent.sources.quoting import any_of, quoted

# Stands for a pod's label in a grouping, and holds the name of the pod's workload.
WORKLOAD = "workload_of_"
# They tell the two halves of a pair of Prometheus servers apart.
_TWIN_LABELS = ("prometheus_replica", "replica", "__replica__", "receive_replica", "rule_replica")
_STRING = r'"(?:\\.|[^"\\])*"'
_SELECTOR = rf'(?P<metric>[\w:]+)\{{\$where(?P<more>(?:[^}}"]|{_STRING})*)\}}'
_TOKEN = re.compile(
    r"(?:(?P<part>histogram_(?:count|sum))\()?"
    rf"(?:(?P<function>\w+)\((?=[\w:]+\{{(?:[^}}\"]|{_STRING})*\}}\[[$\w]+\]\)))?{_SELECTOR}"
    r"(?(function)\[(?P<range>[$\w]+)\]\))(?(part)\))|\$(?P<variable>by|range|seconds|step|long)\b"
)
_WORD = re.compile(rf"{_STRING}|(?P<word>[A-Za-z_:][\w:]*)(?P<brace>\{{)?")
_NEXT_TO_BY = re.compile(r", ?\$by\b|\$by, ?")
_UNIT_SUFFIX = re.compile(r"_(seconds|milliseconds|bytes|ratio|total)(?=(_bucket|_sum|_count)?$)")
_LONG_SECONDS = 600


def underscored(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_:]", "_", name)


def metrics_in(template: str) -> list[str]:
    return [match["metric"] for match in _TOKEN.finditer(template) if match["metric"]]


def for_either(template: str, choices: Sequence[Sequence[str]]) -> str:
    """Has each selector take the series that pass any one of these lists of matchers."""

    def widened(match: re.Match[str]) -> str:
        each = (match[0].replace("$where", ",".join(["$where", *one]), 1) for one in choices)
        return f"({' or '.join(each)})" if match["metric"] else match[0]

    return _TOKEN.sub(widened, template)


def syntax_error(template: str) -> str | None:
    import promql_parser

    try:
        promql_parser.parse(Dialect((), ()).render(template, QueryShape(["job"], [], 60, 15)))
    except ValueError as error:
        return str(error)
    return None


@dataclass(frozen=True, slots=True)
class QueryShape:
    by: Sequence[str]
    matchers: Sequence[str]
    window: int
    step: int
    copies: Sequence[str] = ()  # more labels in which copies of one series differ


class Dialect:
    """All other code writes names with underscores; Prometheus 3 may hold them with dots."""

    def __init__(self, metrics: Collection[str], labels: Collection[str]) -> None:
        self.metrics = {underscored(name) for name in metrics}
        self.labels = {underscored(name) for name in labels}
        self._plain_labels = set(labels)
        self._dotted_labels = {underscored(n): n for n in labels if underscored(n) != n}
        plain = set(metrics)
        self._dotted = {underscored(n): n for n in metrics if underscored(n) not in plain}
        self.twins = [label for label in _TWIN_LABELS if label in self.labels]

    def has(self, metric: str) -> bool:
        return metric in self.metrics or bool(self._dotted_metric(metric))

    def stored_as(self, metric: str) -> str:
        return underscored(self._dotted_metric(metric) or metric)

    def _dotted_metric(self, metric: str) -> str | None:
        # Untranslated OpenTelemetry names have no unit either.
        bare = metric if metric in self.metrics else _UNIT_SUFFIX.sub("", metric)
        return self._dotted.get(bare)

    def render(self, template: str, shape: QueryShape) -> str:
        dotted = any(map(self._dotted_metric, metrics_in(template)))
        twins = ", ".join([*self.twins, *shape.copies])
        once = f"max without ({twins}) " if twins else ""
        values = {
            "native": f"{shape.window}s",
            "by": ", ".join(shape.by),
            "range": f"{shape.window}s",
            "seconds": str(shape.window),
            "step": f"{shape.step}s",
            "long": f"{max(_LONG_SECONDS, shape.window)}s",
        }

        def filled(match: re.Match[str]) -> str:
            if match["variable"]:
                return values[match["variable"]]
            matchers = ",".join(filter(None, [*shape.matchers, match["more"].strip(" ,")]))
            text = f"{match['metric']}{{{matchers}}}"
            if match["function"]:
                reach = values.get(match["range"][1:], match["range"])
                text = f"{match['function']}({text}[{reach}])"
            text = f"{match['part']}({text})" if match["part"] else text
            # `max` would drop a native histogram, whose quantile copies do not move anyway.
            if once and match["range"] != "$native":
                text = f"{once}({text})"
            return self._with_workloads(text, shape.by, dotted)

        text = _TOKEN.sub(filled, template.strip() if shape.by else _NEXT_TO_BY.sub("", template))
        return _WORD.sub(lambda match: self._respelt(match, dotted), text)

    def of_metrics(self, aggregate: str, names: Sequence[str], shape: QueryShape) -> str:
        """Several metrics at once, which may differ in name only."""
        stored = [self._dotted.get(name, name) for name in names]
        text = f"{{{','.join([any_of('__name__', stored), *shape.matchers])}}}"
        text = self._with_workloads(text, shape.by, False)
        text = f"{aggregate} by ({', '.join(shape.by)}) ({text})"
        return _WORD.sub(lambda match: self._respelt(match, False), text)

    def selector(self, template: str, shape: QueryShape) -> str:
        """A bare one, to which a range or an offset can be added."""
        plain = copy.copy(self)
        plain.twins = []
        return plain.render(template, shape)

    def _with_workloads(self, text: str, by: Sequence[str], dotted: bool) -> str:
        for label in (one for one in by if one.startswith(WORKLOAD)):
            pod = self._label(label.removeprefix(WORKLOAD), dotted)
            text = f'label_replace({text}, "{label}", "$1", "{pod}", "(.+?){POD_SUFFIX}")'
        return text

    def _label(self, label: str, dotted: bool) -> str:
        plain = label in self._plain_labels and not dotted
        return label if plain else self._dotted_labels.get(label, label)

    def _respelt(self, match: re.Match[str], dotted: bool) -> str:
        if not (word := match["word"]):
            return match[0]
        if match["brace"]:
            name = self._dotted_metric(word)
            empty = match.string[match.end()] == "}"
            return f"{{__name__={quoted(name)}{'' if empty else ','}" if name else match[0]
        label = self._label(word, dotted)
        return word if label == word else quoted(label)
