"""The calls to Prometheus's HTTP API, and the PromQL that they send."""

import copy
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import NamedTuple

import numpy as np
import promql_parser as promql
from prometheus_api_client.prometheus_connect import PrometheusConnect

from opsagent.domain.events import Context
from opsagent.domain.signals import MAX_VALUE, Floats
from opsagent.errors import QueryRefusedError, ToolRefusedError
from opsagent.http.client import HttpClient, TaskSession
from opsagent.sources.identity import POD_SUFFIX
from opsagent.sources.matchers import any_of, quoted
from opsagent.util.units import HOUR, MINUTE, Span, round_step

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

# Limits that a shorter stretch of time may fit: of Prometheus, Mimir, Thanos and VictoriaMetrics.
_TOO_LARGE = re.compile(
    r"(?i)too many (samples|points)|maximum resolution|time range exceeds|max(imum)?.{0,20}"
    r"(samples|chunks|bytes|points)|exceeded (samples|chunks|bytes) limit|not enough memory"
)
_MAX_HALVINGS = 4

_POINTS = 240
_JITTER = 0.95  # a scrape that is a little late must not round the interval up
USUAL_SCRAPE = 15
_SLOWEST_SCRAPE = 5 * MINUTE

_MAX_CHARACTERS = 600
_MAX_SELECTORS = 4
# They can cut a secret out of a label, in a shape that masking would not know.
_REWRITES_LABELS = ("label_replace", "label_join")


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


class Row(NamedTuple):
    labels: dict[str, str]
    times: Floats
    values: Floats


class PrometheusApi:
    def __init__(self, server: HttpClient, context: Context) -> None:
        self._server, self.context = server, context

    def _client(self) -> PrometheusConnect:
        session = TaskSession(self._server, self.context)
        return PrometheusConnect(self._server.address, session=session)

    def label_names(self, span: Span) -> set[str]:
        with self._server.faults.reading():
            return set(map(str, self._client().get_label_names(_during(span)) or ()))

    def metric_names(self, span: Span, selectors: Sequence[str] = ()) -> set[str]:
        params = {**_during(span), "match[]": list(selectors)} if selectors else _during(span)
        with self._server.faults.reading():
            return set(map(str, self._client().get_label_values("__name__", params) or ()))

    def query_range(
        self, promql: str, span: Span, step: int, halvings: int = _MAX_HALVINGS
    ) -> list[Row]:
        """Leaves out NaN and infinite samples, and the series that have no others."""
        try:
            return self._query_range(promql, span, step)
        except QueryRefusedError as error:
            if not (halvings and span.seconds >= step and _TOO_LARGE.search(error.said)):
                raise
        middle = span.start + span.seconds // step // 2 * step
        halves = Span(span.start, middle), Span(middle + step, span.end)
        return _joined([r for h in halves for r in self.query_range(promql, h, step, halvings - 1)])

    def _query_range(self, promql: str, span: Span, step: int) -> list[Row]:
        start, end = (datetime.fromtimestamp(t, UTC) for t in (span.start, span.end))
        rows = []
        with self._server.faults.reading():
            for result in self._client().custom_query_range(promql, start, end, str(step)) or ():
                flat = map(float, chain.from_iterable(result.get("values", ())))
                samples = np.fromiter(flat, float).reshape(-1, 2)
                samples = samples[np.abs(samples[:, 1]) < MAX_VALUE]
                if len(samples):
                    labels = {underscored(k): str(v) for k, v in result["metric"].items()}
                    rows.append(Row(labels, samples[:, 0], samples[:, 1]))
        return rows


def _joined(rows: list[Row]) -> list[Row]:
    whole: dict[frozenset[tuple[str, str]], Row] = {}
    for row in rows:
        key = frozenset(row.labels.items())
        if earlier := whole.get(key):
            later = row.times > earlier.times[-1]  # a server may round a range outward
            times = np.concatenate([earlier.times, row.times[later]])
            row = Row(row.labels, times, np.concatenate([earlier.values, row.values[later]]))
        whole[key] = row
    return list(whole.values())


def _during(span: Span) -> dict[str, int]:
    # Some servers answer fractional seconds with nothing.
    return {"start": math.floor(span.start), "end": math.ceil(span.end)}


@dataclass(frozen=True, slots=True)
class Grid:
    span: Span
    step: int
    window: int

    @property
    def smear(self) -> int:
        return math.ceil(self.window / self.step)


def grid_for(span: Span, scrape: float, points: int = _POINTS) -> Grid:
    step = round_step(max(scrape, span.seconds / points))
    # A rate needs two samples even when one is late, and must leave none between its windows.
    window = math.ceil(max(step + scrape, 2.5 * scrape))
    end = span.end // min(step, MINUTE) * min(step, MINUTE)
    start = end - max(0, (end - span.start) // step) * step
    return Grid(Span(start, end), step, window)


def as_scrape_interval(seconds_between_samples: float) -> int:
    return round_step(min(seconds_between_samples * _JITTER, _SLOWEST_SCRAPE))


def combined(rows: Sequence[Row], additive: bool) -> Row:
    """Their sum, or else the highest at each time."""
    if len(rows) == 1:
        return rows[0]
    times, index = np.unique(np.concatenate([row.times for row in rows]), return_inverse=True)
    values = np.full(len(times), 0.0 if additive else -np.inf)
    (np.add if additive else np.maximum).at(values, index, np.concatenate([r.values for r in rows]))
    return Row({}, times, values)


def divided(top: Row | None, bottom: Row, absent: float) -> Row:
    """`absent` stands in for the samples that `top` lacks; NaN leaves those times out."""
    amounts = np.full(len(bottom.times), absent)
    if top:
        _, here, there = np.intersect1d(bottom.times, top.times, True, return_indices=True)
        amounts[here] = top.values[there]
    known = (bottom.values > 0) & ~np.isnan(amounts)
    return Row({}, bottom.times[known], amounts[known] / bottom.values[known])


def vet(text: str, span: Span) -> None:
    """Raises a refusal that says what to change."""
    if len(text) > _MAX_CHARACTERS:
        raise ToolRefusedError(f"The query is over {_MAX_CHARACTERS} characters.", "Simplify it.")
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
        most = promql.display_duration(longest)
        raise ToolRefusedError("The range is too long.", f"Use at most [{most}].")
    if isinstance(node, promql.Call) and node.func.name in _REWRITES_LABELS:
        raise ToolRefusedError(f"{node.func.name} is not allowed.", "Group with by (...) instead.")
