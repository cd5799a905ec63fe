"""Checks and runs LogQL that the user typed. Loki itself finds errors of syntax."""

import re
from collections.abc import Iterator

import numpy as np

from opsagent.errors import UsageError
from opsagent.sources.loki.api import LokiApi, LokiEntry
from opsagent.sources.matchers import STRING_LITERAL
from opsagent.sources.prometheus.api import Row
from opsagent.util.text import MASK
from opsagent.util.units import DAY, HOUR, MINUTE, Span, Unit, duration, quantity, round_step

_SELECTOR = re.compile(r"\{[^{}]*\}")
_RANGE = re.compile(r"\[\s*((?:\d+(?:\.\d+)?[a-z]+)+)\s*\]")
_SECONDS = {"s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY, "y": 365 * DAY, "ms": 0.001}
# These rewrite text, and could part a secret from the words by which masking knows it.
_REWRITING = re.compile(r"\b(?:line_format|label_format|label_replace)\b")
_EXTRACTED = re.compile(r"<(\w+)>|(?:\|\s*(?:json|logfmt)|,)\s+(\w+)\s*=\s*[\"`]")
_MAX_SAFE_LENGTH = 5  # a status or a level, but no secret
_MAX_SELECTORS, _MAX_RANGE_SECONDS, _POINTS = 4, DAY, 120
_SAMPLED_SECONDS = 60


def gives_lines(query: str) -> bool:
    return query.lstrip("( \n").startswith("{")


def labels_in(selector: str) -> list[str]:
    return re.findall(r"(\w+)\s*(?:=|!)", STRING_LITERAL.sub("", selector))


def last_lines(api: LokiApi, query: str, window: Span, limit: int) -> list[LokiEntry]:
    _check(api, query, window)
    return api.newest(query, window, limit)


def run_metric_query(api: LokiApi, query: str, window: Span) -> tuple[list[Row], set[str]]:
    """Return the query's series, and the labels whose values had to be hidden."""
    _check(api, query, window)
    # Loki moves a range query's ends to multiples of the step, so the last value is asked apart.
    step = round_step(max(window.seconds / _POINTS, 1))
    first, last = -(-window.start // step) * step, (window.end - 1) // step * step
    parts = [(Span(first - step, last), step)] * (first <= last)
    samples: dict[tuple[tuple[str, str], ...], dict[float, float]] = {}
    for span, seconds in [*parts, (Span(window.end - 1, window.end), 1)]:
        for labels, steps in api.counts(query, span, seconds):
            values = {float(start + seconds): v for start, v in steps.items() if np.isfinite(v)}
            samples.setdefault(tuple(sorted(labels.items())), {}).update(values)
    extracted = {name for groups in _EXTRACTED.findall(query) for name in groups}
    rows, hidden = [], set()
    for pairs, by_time in samples.items():
        unsafe = {k for k, v in pairs if k in extracted and len(v) > _MAX_SAFE_LENGTH}
        hidden |= unsafe
        if by_time:
            times, numbers = np.array(sorted(by_time.items()), float).T
            rows.append(Row({k: MASK if k in unsafe else v for k, v in pairs}, times, numbers))
    return rows, hidden


def _check(api: LokiApi, query: str, window: Span) -> None:
    """Raise `UsageError` if the query is unsafe, or would scan more than the budget allows."""
    syntax = STRING_LITERAL.sub(lambda match: " " * len(match[0]), query)
    if rewriting := _REWRITING.search(syntax):
        raise UsageError(
            f"{rewriting[0]} is not run, as it can move a secret past masking.", "Leave it out."
        )
    if re.search(r"\boffset\s+-?\d", syntax):
        raise UsageError("LogQL's offset is not run.", 'Give the time after the query: "at 22:10".')
    selectors = [query[match.start() : match.end()] for match in _SELECTOR.finditer(syntax)]
    if not 0 < len(selectors) <= _MAX_SELECTORS:
        raise UsageError(
            f'LogQL needs 1 to {_MAX_SELECTORS} stream selectors, such as {{app="checkout"}}.'
        )
    longest = max(_ranges(syntax), default=0)
    if longest > _MAX_RANGE_SECONDS:
        raise UsageError("That range is too costly.", f"Use at most {duration(DAY)}.")
    span = Span(window.start - longest, window.end)
    size = sum(_estimated_bytes(api, selector, span) for selector in selectors)
    if not api.budget.has_room_for(size):
        raise UsageError(
            f"That query would scan about {quantity(size, Unit.BYTES)}, too much for the budget.",
            "Narrow its selector or its window, or raise OPSAGENT_LOKI_SCAN_BUDGET.",
        )


def _ranges(syntax: str) -> Iterator[float]:
    for text in _RANGE.findall(syntax):
        parts = re.findall(r"([\d.]+)([a-z]+)", text)
        yield sum(float(count) * _SECONDS.get(unit, 0) for count, unit in parts)


def _estimated_bytes(api: LokiApi, selector: str, span: Span) -> float:
    """Take the index's size, or that of a short sample, as the index lacks the newest lines."""
    labels = labels_in(selector)
    indexed = api.indexed_bytes(selector, labels[0], span) if labels else 0
    if not api.budget.has_room_for(indexed):
        return indexed
    end = span.end // _SAMPLED_SECONDS * _SAMPLED_SECONDS
    query = f"sum(bytes_over_time({selector} [{_SAMPLED_SECONDS}s]))"
    rows = api.counts(query, Span(end - _SAMPLED_SECONDS, end), _SAMPLED_SECONDS)
    sampled = sum(size for row in rows for size in row.steps.values())
    return max(indexed, sampled * span.seconds / _SAMPLED_SECONDS)
