"""Arithmetic on the rows of answers that share a grid."""

from collections.abc import Sequence

import numpy as np

from opsagent.sources.prometheus.api import Row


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
