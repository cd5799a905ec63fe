"""Renders PromQL from templates, and checks the PromQL that a model wrote."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache

import promql_parser as promql

from opsagent.errors import ToolRefusedError
from opsagent.sources.identity import POD_SUFFIX
from opsagent.sources.matchers import quoted
from opsagent.util.units import HOUR, Span

# Prefix of the label that replaces a pod label in a grouping, and holds the pod's workload.
WORKLOAD = "workload_of_"
# The label that holds a metric's name in a query for several. `or` would ignore `__name__`.
METRIC = "opsagent_metric"
METRICS_PER_QUERY = 10  # each has its own selector, and gateways limit a URL's length
# These labels distinguish the replicas of a high-availability pair of Prometheus servers.
_HA_REPLICA_LABELS = (
    "prometheus_replica",
    "replica",
    "__replica__",
    "receive_replica",
    "rule_replica",
)
_STRING = r'"(?:\\.|[^"\\])*"'
_SELECTOR = rf'(?P<metric>[\w:]+)\{{\$where(?P<more>(?:[^}}"]|{_STRING})*)\}}'
_TOKEN = re.compile(
    r"(?:(?P<part>histogram_(?:count|sum))\()?"
    rf"(?:(?P<function>\w+)\((?=[\w:]+\{{(?:[^}}\"]|{_STRING})*\}}\[[$\w]+\]\)))?{_SELECTOR}"
    r"(?(function)\[(?P<range>[$\w]+)\]\))(?(part)\))|\$(?P<variable>by|range|seconds|step|long)\b"
)
_WORD = re.compile(rf"{_STRING}|(?P<word>[A-Za-z_:][\w:]*)(?P<brace>\{{)?")
_NEXT_TO_BY = re.compile(r", ?\$by\b|\$by, ?")
_UNIT_SUFFIX = re.compile(
    r"(_(seconds|milliseconds|bytes|ratio)(_total)?|_total)(?=(_bucket|_sum|_count)?$)"
)
_LONG_SECONDS = 600

_MAX_QUERY_LENGTH = 600
_MAX_SELECTORS = 4
# These can extract part of a secret from a label, which masking would then not recognise.
LABEL_FUNCTIONS = ("label_replace", "label_join")


@dataclass(frozen=True, slots=True)
class QueryShape:
    """The values that fill in a query template."""

    by: Sequence[str]
    matchers: Sequence[str]
    window: int
    step: int
    copies: Sequence[str] = ()  # further labels in which duplicates of one series differ


class Dialect:
    """Renders query templates with the metric and label names of one server.

    All other code writes names with underscores, but Prometheus 3 may store them with dots.
    """

    def __init__(self, metrics: Collection[str], labels: Collection[str]) -> None:
        self.stored_metrics = plain = set(metrics)
        self.metrics = {underscored(name) for name in metrics}
        self.labels = {underscored(name) for name in labels}
        self._plain_labels = set(labels)
        self._dotted_labels = {underscored(n): n for n in labels if underscored(n) != n}
        self._dotted = {underscored(n): n for n in metrics if underscored(n) not in plain}
        self.ha_labels = [label for label in _HA_REPLICA_LABELS if label in self.labels]

    def has(self, metric: str) -> bool:
        return metric in self.metrics or bool(self._dotted_metric(metric))

    def stored_as(self, metric: str) -> str:
        return underscored(self._dotted_metric(metric) or metric)

    def spellings(self, label: str) -> list[str]:
        """Return the names under which the server stores a label."""
        names = dict.fromkeys([label, self._dotted_labels.get(label, label)])
        return [name for name in names if name in self._plain_labels]

    def _dotted_metric(self, metric: str) -> str | None:
        # Untranslated OpenTelemetry names have no unit either.
        bare = metric if metric in self.metrics else without_unit(metric)
        return self._dotted.get(bare)

    def render(self, template: str, shape: QueryShape) -> str:
        """Fill in a template, counting series that replicas duplicate only once."""
        dotted = bool(self._dotted) and any(map(self._dotted_metric, metrics_in(template)))
        ha_labels = ", ".join([*self.ha_labels, *shape.copies])
        dedupe = f"max without ({ha_labels}) " if ha_labels else ""
        values = {
            "native": f"{shape.window}s",
            "by": ", ".join(shape.by),
            "range": f"{shape.window}s",
            "seconds": str(shape.window),
            "step": f"{shape.step}s",
            "long": f"{max(_LONG_SECONDS, shape.window)}s",
        }

        def fill(match: re.Match[str]) -> str:
            if match["variable"]:
                return values[match["variable"]]
            matchers = ",".join(filter(None, [*shape.matchers, match["more"].strip(" ,")]))
            text = f"{match['metric']}{{{matchers}}}"
            if match["function"]:
                window = values.get(match["range"][1:], match["range"])
                text = f"{match['function']}({text}[{window}])"
            text = f"{match['part']}({text})" if match["part"] else text
            # `max` would drop a native histogram, and duplicates do not change its quantile.
            if dedupe and match["range"] != "$native":
                text = f"{dedupe}({text})"
            return self._with_workloads(text, shape.by, dotted)

        text = _TOKEN.sub(fill, template.strip() if shape.by else _NEXT_TO_BY.sub("", template))
        if not (self._dotted or self._dotted_labels):
            return text
        return _WORD.sub(lambda match: self._stored_spelling(match, dotted), text)

    def of_metrics(self, aggregate: str, names: Sequence[str], shape: QueryShape) -> str:
        """Build one query that aggregates each of these metrics, with its name in `METRIC`."""
        return of_each(
            {
                name: self.selector(f"{aggregate} by ($by) ({name}{{$where}})", shape)
                for name in names
            }
        )

    def selector(self, template: str, shape: QueryShape) -> str:
        """Render without deduplication, so that a range or an offset can be appended."""
        plain = copy.copy(self)
        plain.ha_labels = []
        return plain.render(template, shape)

    def _with_workloads(self, text: str, by: Sequence[str], dotted: bool) -> str:
        for label in (name for name in by if name.startswith(WORKLOAD)):
            pod = self._label(label.removeprefix(WORKLOAD), dotted)
            text = f'label_replace({text}, "{label}", "$1", "{pod}", "(.+?){POD_SUFFIX}")'
        return text

    def _label(self, label: str, dotted: bool) -> str:
        plain = label in self._plain_labels and not dotted
        return label if plain else self._dotted_labels.get(label, label)

    def _stored_spelling(self, match: re.Match[str], dotted: bool) -> str:
        if not (word := match["word"]):
            return match[0]
        if match["brace"]:
            name = self._dotted_metric(word)
            empty = match.string[match.end()] == "}"
            return f"{{__name__={quoted(name)}{'' if empty else ','}" if name else match[0]
        label = self._label(word, dotted)
        return word if label == word else quoted(label)


def named_selector(metric: str, *matchers: str) -> str:
    """Return a selector for a metric's stored name, whatever characters it has."""
    if re.fullmatch(r"[A-Za-z_:][\w:]*", metric, re.ASCII):
        return f"{metric}{{{', '.join(matchers)}}}"
    return f"{{{', '.join([f'__name__={quoted(metric)}', *matchers])}}}"


def of_each(queries: Mapping[str, str]) -> str:
    """Join one query for each metric. Google refuses a pattern for a metric's name."""
    return " or ".join(
        f'label_replace({query}, "{METRIC}", {quoted(name.replace("$", "$$"))}, "", "")'
        for name, query in queries.items()
    )


def in_batches(metrics: Sequence[str]) -> list[Sequence[str]]:
    starts = range(0, len(metrics), METRICS_PER_QUERY)
    return [metrics[start : start + METRICS_PER_QUERY] for start in starts]


@lru_cache(maxsize=4096)
def underscored(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_:]", "_", name)


def without_unit(metric: str) -> str:
    """Return an OpenTelemetry metric's name without the suffix that Prometheus adds to it."""
    return _UNIT_SUFFIX.sub("", metric)


def without_units(template: str) -> str:
    return re.sub(r"[\w:]+(?=\{\$where)", lambda match: without_unit(match[0]), template)


def metrics_in(template: str) -> list[str]:
    return [match["metric"] for match in _TOKEN.finditer(template) if match["metric"]]


def match_any(template: str, choices: Sequence[Sequence[str]]) -> str:
    """Widen each selector to the series that match any one of these lists of matchers."""

    def widen(match: re.Match[str]) -> str:
        each = (match[0].replace("$where", ",".join(["$where", *extra]), 1) for extra in choices)
        return f"({' or '.join(each)})" if match["metric"] else match[0]

    return _TOKEN.sub(widen, template)


def syntax_error(template: str) -> str | None:
    try:
        promql.parse(Dialect((), ()).render(template, QueryShape(["job"], [], 60, 15)))
    except ValueError as error:
        return str(error)
    return None


def check_query(text: str, span: Span) -> None:
    """Raise `ToolRefusedError` if a model's query is unsafe or too costly."""
    if len(text) > _MAX_QUERY_LENGTH:
        raise ToolRefusedError(f"The query is over {_MAX_QUERY_LENGTH} characters.", "Simplify it.")
    try:
        tree = promql.parse(text)
    except ValueError as error:
        raise ToolRefusedError(f"That is not PromQL: {error}.") from None
    nodes: list[promql.Expr] = []
    promql.walk(tree, pre_visit=nodes.append)
    selectors = [n.vector_selector for n in nodes if isinstance(n, promql.MatrixSelector)]
    selectors += [node for node in nodes if isinstance(node, promql.VectorSelector)]
    if not selectors or not all(selector.name for selector in selectors):
        raise ToolRefusedError("Each selector needs a metric name.", "Use one from list_metrics.")
    if len(selectors) > _MAX_SELECTORS:
        raise ToolRefusedError(f"The query has over {_MAX_SELECTORS} selectors.", "Simplify it.")
    if any(selector.offset or selector.at for selector in selectors):
        raise ToolRefusedError("offset and @ would leave the window.", "Remove them.")
    longest = timedelta(seconds=min(HOUR, max(span.seconds, HOUR / 12)))
    for node in nodes:
        _refuse_if_costly(node, longest)


def _refuse_if_costly(node: promql.Expr, longest: timedelta) -> None:
    if isinstance(node, promql.SubqueryExpr):
        raise ToolRefusedError("Subqueries are not allowed.", "Use a plain range, such as [5m].")
    if isinstance(node, promql.MatrixSelector) and node.range > longest:
        limit = promql.display_duration(longest)
        raise ToolRefusedError("The range is too long.", f"Use at most [{limit}].")
    if isinstance(node, promql.Call) and node.func.name in LABEL_FUNCTIONS:
        raise ToolRefusedError(f"{node.func.name} is not allowed.", "Group with by (...) instead.")
