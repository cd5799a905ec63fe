"""Vets PromQL that a model wrote."""

from datetime import timedelta

import promql_parser as promql

from opsagent.errors import ToolRefusedError
from opsagent.util.units import HOUR, Span

_MAX_CHARACTERS = 600
_MAX_SELECTORS = 4
# They can cut a secret out of a label, in a shape that masking would not know.
_REWRITES_LABELS = ("label_replace", "label_join")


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
