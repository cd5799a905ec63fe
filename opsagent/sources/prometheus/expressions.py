"""Takes an alerting rule's PromQL apart: its cost, its thresholds, and the query for one alert."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import promql_parser as promql

from opsagent.domain.signals import MAX_VALUE
from opsagent.sources.masked import MAX_EXPRESSION_LENGTH
from opsagent.sources.matchers import STRING_LITERAL, quoted

# The longest rules of the kubernetes-mixin have a third of these.
_MAX_TOKENS, _MAX_DEPTH, _MAX_SELECTORS = 800, 30, 24
_MAX_SAMPLES = 5_000_000  # for each series; a range of 30 days fits at the fewest points
_MAX_LABEL_GROWTH = 64  # nested label functions multiply the length of a label
_SAMPLE_SECONDS = 15  # the usual interval of scrapes, and of a subquery that gives none

_TEXT = re.compile(rf"{STRING_LITERAL.pattern}|#.*")
_PLACEHOLDER = re.compile(r'"?__text(\d+)__"?')
_TOKEN = re.compile(r"[\w:.]+|\S")
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_PLAIN_NAMES = re.compile(r"[\w:.]+(\|[\w:.]+)*")
_HUGE_DURATION = re.compile(r"(?:\[|\boffset\b)[^\]),]*?(?:\d{8}|\d{3}y|\d[eE])", re.IGNORECASE)

_MIRRORED = {">": "<", ">=": "<=", "<": ">", "<=": ">=", "==": "==", "!=": "!="}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": math.pow,
}
_LABEL_FUNCTIONS = ("label_replace", "label_join")
# A matcher inside one of these would change the value, and not just select it.
_OPAQUE_FUNCTIONS = ("absent", "absent_over_time", "scalar", "vector", "info")

_Labels = Mapping[str, str]


class UnusableRuleError(ValueError):
    """A rule is not evaluated. The message completes a sentence that begins "Its rule"."""


class Comparison(NamedTuple):
    """A part of a rule, as `value operator limit`."""

    value: str
    operator: str
    limit: float | str  # a query, if the limit varies


class Expression:
    """A rule's expression, which is untrusted. Raise `UnusableRuleError` if it is unsafe."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise UnusableRuleError("is too long")
        # The parser prints strings without their escapes, so it gets only placeholders.
        self._literals: list[str] = []
        self._tree = _parse(_TEXT.sub(self._set_aside, text))
        self._nodes: list[promql.Expr] = []
        promql.walk(self._tree, pre_visit=self._nodes.append)
        self._selectors = [n for n in self._nodes if isinstance(n, promql.VectorSelector)]
        self._selectors += (
            node.vector_selector for node in self._nodes if isinstance(node, promql.MatrixSelector)
        )
        if len(self._selectors) > _MAX_SELECTORS:
            raise UnusableRuleError(f"has over {_MAX_SELECTORS} selectors")
        if math.prod(map(self._label_growth, self._nodes)) > _MAX_LABEL_GROWTH:
            raise UnusableRuleError("builds labels that may be too long")
        self.metrics = sorted({name for node in self._selectors for name in self._names(node)})

    @property
    def fixed_labels(self) -> dict[str, str]:
        """The labels that the selectors match to one value, such as the `job` of a sum."""
        values: dict[str, set[str]] = {}
        for matcher in (m for node in self._selectors for m in node.matchers.matchers):
            if matcher.op == promql.MatchOp.Equal and matcher.name != "__name__":
                values.setdefault(self._plain(matcher.name), set()).add(self._plain(matcher.value))
        return {name: seen.pop() for name, seen in values.items() if len(seen) == 1}

    def is_affordable(self, seconds: float, step: float) -> bool:
        return _samples_read(self._tree, seconds, step) <= _MAX_SAMPLES

    def narrowed(self, labels: _Labels) -> str:
        """Return the whole rule, with matchers for `labels` wherever they change no value."""
        return self._query(self._tree, labels)

    def comparisons(self, labels: _Labels) -> list[Comparison]:
        """Return the final comparison, or one for each side of an `or`, narrowed to `labels`."""
        found = []
        for node, kept in self._deciding(self._tree, labels):
            value, limit, sign = node.lhs, node.rhs, str(node.op)
            of_value, of_limit = self._labels_of_sides(node, kept)
            if _constant(value) is not None:
                value, limit, sign, of_value = limit, value, _MIRRORED[sign], of_limit
            fixed = _constant(limit)
            bound = self._query(_unwrapped(limit), of_limit) if fixed is None else fixed
            found.append(Comparison(self._query(_unwrapped(value), of_value), sign, bound))
        return found

    def _deciding(
        self, node: promql.Expr, labels: _Labels
    ) -> Iterator[tuple[promql.BinaryExpr, _Labels]]:
        if not isinstance(node := _unwrapped(node), promql.BinaryExpr):
            return
        sign, (left, right) = str(node.op), self._labels_of_sides(node, labels)
        if sign in _MIRRORED:
            if not (node.modifier and node.modifier.return_bool):
                yield node, labels
        elif sign == "or":
            yield from self._deciding(node.lhs, labels)
            yield from self._deciding(node.rhs, right)
        # `(x > 1) * on (…) group_left info` only adds labels to the comparison's result.
        elif sign in ("and", "unless") or (sign == "*" and node.modifier):
            yield from self._deciding(node.lhs, left)

    def _query(self, node: promql.Expr, labels: _Labels) -> str:
        # Label values go in as placeholders too, so that none is ever taken for syntax.
        literals, hidden = [*self._literals], {}
        for name, value in labels.items():
            if _NAME.fullmatch(name) and not name.startswith("__"):
                hidden[name] = f"__text{len(literals)}__"
                literals.append(quoted(value))
        return _PLACEHOLDER.sub(lambda match: literals[int(match[1])], self._print(node, hidden))

    def _print(self, node: promql.Expr, labels: _Labels) -> str:
        """Print a node, and pass each label down to the selectors that it comes from."""
        match node:
            case promql.VectorSelector():
                return self._selector(node, labels) + _offset(node)
            case promql.MatrixSelector(vector_selector=inner):
                length = promql.display_duration(node.range)
                return f"{self._selector(inner, labels)}[{length}]{_offset(inner)}"
            case promql.SubqueryExpr():
                ends = (promql.display_duration(t) if t else "" for t in (node.range, node.step))
                return f"{self._print(node.expr, labels)}[{':'.join(ends)}]{_offset(node)}"
            case promql.ParenExpr():
                return f"({self._print(node.expr, labels)})"
            case promql.UnaryExpr():
                return f"-{self._print(node.expr, labels)}"
            case promql.BinaryExpr():
                left, right = self._labels_of_sides(node, labels)
                sign = f"{node.op}{_modifiers(node)}"
                return f"{self._print(node.lhs, left)} {sign} {self._print(node.rhs, right)}"
            case promql.AggregateExpr():
                return self._aggregate(node, labels)
            case promql.Call():
                if node.func.name in _LABEL_FUNCTIONS:
                    labels = _without(labels, [self._plain(node.args[1].val)])
                labels = {} if node.func.name in _OPAQUE_FUNCTIONS else labels
                return f"{node.func.name}({', '.join(self._print(a, labels) for a in node.args)})"
        return str(node)

    def _selector(self, node: promql.VectorSelector, labels: _Labels) -> str:
        own = node.matchers.matchers
        settled = [matcher.name for matcher in own if matcher.op == promql.MatchOp.Equal]
        added = (f'{name}="{value}"' for name, value in _without(labels, settled).items())
        inner = ",".join([*map(str, own), *added])
        return f"{node.name or ''}{{{inner}}}" if inner else str(node.name)

    def _aggregate(self, node: promql.AggregateExpr, labels: _Labels) -> str:
        names, grouping = node.modifier.labels if node.modifier else [], ""
        if node.modifier and node.modifier.type == promql.AggModifierType.Without:
            labels, grouping = _without(labels, names), f" without ({', '.join(names)}) "
        else:
            labels, grouping = _only(labels, names), f" by ({', '.join(names)}) " * bool(names)
        labels = {} if str(node.op) == "count_values" else labels
        parameter = f"{self._print(node.param, {})}, " if node.param else ""
        return f"{node.op}{grouping}({parameter}{self._print(node.expr, labels)})"

    def _labels_of_sides(self, node: promql.BinaryExpr, labels: _Labels) -> tuple[_Labels, _Labels]:
        """Return which of the result's labels each side must have."""
        if not ((modifier := node.modifier) and (matching := modifier.matching)):
            return labels, labels
        on = matching.type == promql.LabelModifierType.Include
        shared = (_only if on else _without)(labels, matching.labels)
        many = _without(labels, modifier.group_labels or [])
        if modifier.card == promql.VectorMatchCardinality.ManyToOne:
            return many, shared
        if modifier.card == promql.VectorMatchCardinality.OneToMany:
            return shared, many
        if str(node.op) == "or":  # any series on the left that matches hides the right side
            return shared, labels
        return (labels if str(node.op) in ("and", "unless") else shared), shared

    def _set_aside(self, match: re.Match[str]) -> str:
        if match[0].startswith("#"):
            return " "
        self._literals.append(match[0])
        return f'"__text{len(self._literals) - 1}__"'

    def _plain(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._literals[int(match[1])][1:-1], text)

    def _names(self, selector: promql.VectorSelector) -> list[str]:
        if selector.matchers.or_matchers:
            raise UnusableRuleError("is not PromQL")
        if selector.name:
            return [self._plain(selector.name)]
        for matcher in (m for m in selector.matchers.matchers if m.name == "__name__"):
            names, is_regex = self._plain(matcher.value), matcher.op == promql.MatchOp.Re
            exact = matcher.op == promql.MatchOp.Equal or (is_regex and "." not in names)
            if exact and _PLAIN_NAMES.fullmatch(names):
                return names.split("|")
        raise UnusableRuleError("has a selector with no metric name")

    def _label_growth(self, node: promql.Expr) -> int:
        if not (isinstance(node, promql.Call) and node.func.name in _LABEL_FUNCTIONS):
            return 1
        if node.func.name == "label_join":
            return max(1, len(node.args) - 3)
        replacement = self._plain(node.args[2].val)
        return max(1, replacement.count("$") + replacement.count("\\"))  # an escape may be a $


def _parse(text: str) -> promql.Expr:
    """Parse text that has no strings. What could exhaust the parser is refused first."""
    tokens, depth, deepest = _TOKEN.findall(text), 0, 0
    for token in tokens:
        depth += (token == "(") - (token == ")")
        deepest = max(deepest, depth)
    if len(tokens) > _MAX_TOKENS or deepest > _MAX_DEPTH:
        raise UnusableRuleError("is too long")
    if "@" in tokens:
        raise UnusableRuleError("is pinned to one time with @")
    if _HUGE_DURATION.search(text):
        raise UnusableRuleError("would read too many samples")
    if text.count("__text") != text.count('"__text'):
        raise UnusableRuleError("is not PromQL")
    try:
        return promql.parse(text)
    except (ValueError, OverflowError):
        raise UnusableRuleError("is not PromQL") from None


def _samples_read(node: promql.Expr, seconds: float, step: float) -> float:
    """Estimate the samples that a range query handles for each series that it selects."""
    points = seconds / step + 1
    match node:
        case promql.VectorSelector():
            return points
        case promql.MatrixSelector():
            return points * max(1, node.range.total_seconds() / _SAMPLE_SECONDS)
        case promql.SubqueryExpr():
            length = node.range.total_seconds() if node.range else 0
            inner = node.step.total_seconds() if node.step else _SAMPLE_SECONDS
            own = (points * length + seconds + length) / inner
            return own + _samples_read(node.expr, seconds + length, inner)
        case promql.BinaryExpr():
            children = [node.lhs, node.rhs]
        case promql.AggregateExpr():
            children = [node.expr, *filter(None, [node.param])]
        case promql.ParenExpr() | promql.UnaryExpr():
            children = [node.expr]
        case promql.Call():
            children = node.args
        case _:
            children = []
    return sum(_samples_read(child, seconds, step) for child in children)


def _constant(node: promql.Expr) -> float | None:
    """Return the value of a number, or of arithmetic on numbers such as `14.4 * 0.01`."""
    value = None
    match _unwrapped(node):
        case promql.NumberLiteral(val=number):
            value = number
        case promql.UnaryExpr(expr=inner):
            value = None if (positive := _constant(inner)) is None else -positive
        case promql.BinaryExpr(op=sign, lhs=lhs, rhs=rhs) if str(sign) in _ARITHMETIC:
            if (left := _constant(lhs)) is not None and (right := _constant(rhs)) is not None:
                try:
                    value = _ARITHMETIC[str(sign)](left, right)
                except (ArithmeticError, ValueError):
                    return None
    return value if value is not None and abs(value) < MAX_VALUE else None


def _unwrapped(node: promql.Expr) -> promql.Expr:
    while isinstance(node, promql.ParenExpr):
        node = node.expr
    return node


def _modifiers(node: promql.BinaryExpr) -> str:
    if not (modifier := node.modifier):
        return ""
    text = " bool" * modifier.return_bool
    if matching := modifier.matching:
        word = "on" if matching.type == promql.LabelModifierType.Include else "ignoring"
        text += f" {word} ({', '.join(matching.labels)})"
    if modifier.card == promql.VectorMatchCardinality.ManyToOne:
        text += f" group_left ({', '.join(modifier.group_labels or [])})"
    elif modifier.card == promql.VectorMatchCardinality.OneToMany:
        text += f" group_right ({', '.join(modifier.group_labels or [])})"
    return text


def _offset(node: promql.VectorSelector | promql.SubqueryExpr) -> str:
    if not node.offset:
        return ""
    sign = "-" * (node.offset.total_seconds() < 0)
    return f" offset {sign}{promql.display_duration(abs(node.offset))}"


def _only(labels: _Labels, names: list[str]) -> _Labels:
    return {name: value for name, value in labels.items() if name in names}


def _without(labels: _Labels, names: list[str]) -> _Labels:
    return {name: value for name, value in labels.items() if name not in names}
