"""Checks and runs PromQL that the user typed, and reads the versions in a server's labels."""

import math
import re
from collections.abc import Mapping
from datetime import timedelta

import promql_parser as promql

from opsagent.domain.events import Context
from opsagent.errors import UsageError
from opsagent.http.client import HttpClient
from opsagent.sources.prometheus.api import DEFAULT_SCRAPE_SECONDS, PrometheusApi, Row
from opsagent.sources.prometheus.promql import LABEL_FUNCTIONS, named_selector
from opsagent.sources.prometheus.source import DirectPromql
from opsagent.sources.protocols import RunningVersion
from opsagent.util.text import one_line
from opsagent.util.units import DAY, Span

_MAX_SELECTORS = 8
_MAX_RANGE = timedelta(days=7)
_MAX_SUBQUERY_STEPS = 1440
_USUAL_SUBQUERY_STEP = timedelta(minutes=1)
_MAX_POINTS = 240
# Each point reads its whole range again, so a long range gets fewer points.
_MAX_SECONDS_READ = 10 * DAY

_VERSION_LABELS = ("service_version", "version", "app_version", "build_version")
_IMAGES = "kube_pod_container_info"
_NO_VERSION = ("", "unknown", "(devel)", "none")
# These give the version of a host, a runtime or a library.
_NOT_ITS_OWN = re.compile(
    r"(?!.*build_info)(?:kube|node|machine|cadvisor|container|python|go|jvm|nodejs|ruby|php|dotnet"
    r"|erlang|process|otel|django|flask)_.*|.*exporter_build_info"
)
_MAX_INFO_METRICS = 100


def run_promql(
    server: HttpClient, query: str, window: Span, limit: int, context: Context
) -> list[Row]:
    """Evaluate the query across the window, with at most `limit` series at each point."""
    tree, seconds_read = _checked(query)
    points = max(1, min(_MAX_POINTS, int(_MAX_SECONDS_READ // seconds_read)))
    step = max(DEFAULT_SCRAPE_SECONDS, math.ceil(window.seconds / points))
    span = Span(window.end - min(points - 1, window.seconds // step) * step, window.end)
    # The line break ends a comment.
    bounded = query if _is_scalar(tree) else f"topk({limit}, ({query}\n))"
    # A query that the server finds too large is not tried again in parts.
    return PrometheusApi(server, context, stops_server=True).query_range(bounded, span, step, 0)


def _checked(query: str) -> tuple[promql.Expr, float]:
    """Return the query's tree, and how many seconds of samples one evaluation reads."""
    try:
        tree = promql.parse(query)
    except ValueError as error:
        raise UsageError(f"That is not valid PromQL: {one_line(str(error), 200)}.") from None
    if isinstance(_unwrapped(tree), promql.MatrixSelector | promql.SubqueryExpr):
        raise UsageError("That query gives a range.", "Wrap it in rate() or max_over_time().")
    nodes = _nodes(tree)
    selectors = [n.vector_selector for n in nodes if isinstance(n, promql.MatrixSelector)]
    selectors += [node for node in nodes if isinstance(node, promql.VectorSelector)]
    if not all(map(_names_one_metric, selectors)):
        raise UsageError("A selector with no metric name would read too much.", "Name the metric.")
    if len(selectors) > _MAX_SELECTORS:
        raise UsageError(f"The query has over {_MAX_SELECTORS} selectors.", "Ask for its parts.")
    for node in nodes:
        _refuse_if_unsafe(node)
    return tree, _seconds_read(tree)


def _refuse_if_unsafe(node: promql.Expr) -> None:
    if isinstance(node, promql.Call) and node.func.name in LABEL_FUNCTIONS:
        raise UsageError(
            f"{node.func.name} is not run, as it can move a secret past masking.",
            "Group with by (...) instead.",
        )
    if (
        isinstance(node, promql.MatrixSelector | promql.SubqueryExpr)
        and (node.range or _MAX_RANGE) > _MAX_RANGE
    ):
        raise UsageError("That range is too costly.", f"Use at most [{_MAX_RANGE.days}d].")
    if isinstance(node, promql.SubqueryExpr):
        is_nested = any(isinstance(inner, promql.SubqueryExpr) for inner in _nodes(node.expr))
        if (
            is_nested
            or _steps(node) > _MAX_SUBQUERY_STEPS
            or _seconds_read(node) > _MAX_SECONDS_READ
        ):
            raise UsageError(
                "That subquery is too costly.",
                f"Use one of at most {_MAX_SUBQUERY_STEPS:,} steps over short ranges.",
            )


def _seconds_read(tree: promql.Expr) -> float:
    seconds = [float(DEFAULT_SCRAPE_SECONDS)]
    for node in _nodes(tree):
        if isinstance(node, promql.MatrixSelector):
            seconds.append(node.range.total_seconds())
        elif isinstance(node, promql.SubqueryExpr):
            seconds.append(_steps(node) * _seconds_read(node.expr))
    return max(seconds)


def _steps(subquery: promql.SubqueryExpr) -> float:
    return (subquery.range or _MAX_RANGE) / (subquery.step or _USUAL_SUBQUERY_STEP)


def _names_one_metric(selector: promql.VectorSelector) -> bool:
    return bool(selector.name) or any(
        matcher.name == "__name__" and matcher.op == promql.MatchOp.Equal
        for matcher in selector.matchers.matchers
    )


def _nodes(tree: promql.Expr) -> list[promql.Expr]:
    nodes: list[promql.Expr] = []
    promql.walk(tree, pre_visit=nodes.append)
    return nodes


def _unwrapped(node: promql.Expr) -> promql.Expr:
    return _unwrapped(node.expr) if isinstance(node, promql.ParenExpr | promql.UnaryExpr) else node


def _is_scalar(node: promql.Expr) -> bool:
    node = _unwrapped(node)
    if isinstance(node, promql.BinaryExpr):
        return _is_scalar(node.lhs) and _is_scalar(node.rhs)
    if isinstance(node, promql.Call):
        return bool(node.func.return_type == promql.ValueType.Scalar)
    return isinstance(node, promql.NumberLiteral)


def versions_at(server: DirectPromql, at: float, context: Context) -> list[RunningVersion]:
    """Return each service's versions from its info metrics, or else its containers' images."""
    span = Span(at - 300, at)
    names = server.metrics_matching(".+_info", span, context)
    own = sorted(n for n in names if not _NOT_ITS_OWN.fullmatch(n))
    matchers, found = server.matchers(span, context), list[RunningVersion]()
    for metrics, labels in ((own, _VERSION_LABELS), (sorted(names & {_IMAGES}), ("image",))):
        by = dict.fromkeys([*server.service_labels, *server.place_labels, *labels])
        known = {version.service for version in found}
        for batch in server.batches(metrics[:_MAX_INFO_METRICS]):
            series = server.of_metrics(batch, lambda metric: named_selector(metric, *matchers))
            query = f"count by ({', '.join(by)}) ({server.by_workload(series)})"
            found += [
                RunningVersion(row.service, version, query)
                for row in server.rows(query, Span(at, at), 1, context)
                if row.service not in known and (version := _version_in(row.labels, labels))
            ]
    return list(dict.fromkeys(found))


def _version_in(labels: Mapping[str, str], names: tuple[str, ...]) -> str:
    # An image is given without its registry.
    values = (labels.get(name, "").rpartition("/")[2] or labels.get(name, "") for name in names)
    return next((value for value in values if value.lower() not in _NO_VERSION), "")
