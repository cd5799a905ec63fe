"""Rewrites a probe's template so that one evaluation gives one number for a whole window."""

import re
from dataclasses import dataclass, replace

from opsagent.domain.answer import MEAN, TALLIES, FigureRequest, Over, Quantity, statistic_in
from opsagent.sources.prometheus.grid import Grid
from opsagent.sources.prometheus.probes import FamilyQueries, Probe, measure_of
from opsagent.util.units import Unit, duration

_P99 = "histogram_quantile(0.99,"
_OF_REQUESTS = {
    Quantity.ERROR_RATE: "failed requests over all requests of the window",
    Quantity.TRAFFIC: "all of the window over its length",
}
_ESTIMATE = "the counter's increase over the window, which Prometheus extrapolates to its ends"


@dataclass(frozen=True, slots=True)
class Formula:
    measure: str
    unit: Unit
    template: str
    rank: int
    # What the template gives with the window as its range; empty where it has to be sampled.
    whole: str = ""
    summary: str = "avg"  # of the samples, where nothing else is asked for

    def over(self, over: Over, grid: Grid) -> tuple[str, str]:
        """What goes round the rendered template, at {}, and the definition of the result."""
        function = {Over.PEAK: "max", Over.LOWEST: "min"}.get(over, self.summary)
        word = {"max": "highest", "min": "lowest", "avg": "average"}.get(function, "median")
        opening = "quantile_over_time(0.5, " if word == "median" else f"{function}_over_time("
        each = f", each over {duration(grid.window)}" if _is_rate(self.template) else ""
        worst = ", of the worst replica" if re.match(r"\(?(max|1 - min) by", self.template) else ""
        return (
            # The comparison drops the NaN of a moment with no requests.
            f"{opening}(({{}}) > -Inf)[{grid.span.seconds:.0f}s:{grid.step}s])",
            f"the {word} of its values every {duration(grid.step)}{each}{worst}",
        )


def _is_rate(template: str) -> bool:
    return "$range" in template or "$native" in template


def formula_of(wanted: FigureRequest, kit: FamilyQueries, probe: Probe) -> Formula | None:
    """None where the probe measures something else."""
    meaning, template, measure = probe.meaning, probe.query, probe.meaning.measure
    if wanted.quantile and _P99 in template:
        template = template.replace(_P99, f"histogram_quantile({wanted.quantile:g},")
        measure = measure.replace("p99", wanted.statistic, 1)
        wanted = wanted.model_copy(update={"statistic": ""})
    rank = wanted.fit(meaning.signal, meaning.measure, meaning.unit)
    # Whether a share of successes is a percentage shows only in its values.
    if rank is None or meaning.good:
        return None
    if meaning.factor != 1:
        template = f"({template}) * {meaning.factor!r}"
    formula = Formula(measure, meaning.unit, template, rank)
    if wanted.quantity in TALLIES:
        return _tally(wanted.quantity, formula, kit)
    whole = _OF_REQUESTS.get(wanted.quantity, "")
    if wanted.quantity is Quantity.LATENCY:
        is_mean = statistic_in(measure) == MEAN
        formula = formula if is_mean else replace(formula, summary="median")
        whole = "the quantile of the whole window's histogram, interpolated within a bucket"
        whole = "the total time of the window's requests over their number" if is_mean else whole
    return replace(formula, whole=whole) if _is_rate(template) else formula


def _tally(quantity: Quantity, formula: Formula, kit: FamilyQueries) -> Formula | None:
    template, measure = formula.template, formula.measure.replace("rate of ", "increase of ")
    if "$long" in template:
        template, whole = template.replace("$long", "$range"), "the counters' rise in the window"
        return Formula(str(quantity), Unit.COUNT, template, formula.rank, whole)
    if formula.unit is Unit.RATIO:
        if not (requests := kit.requests) or requests.error_ratio != template:
            return None
        template = " or ".join(filter(None, [requests.failures, f"0 * {requests.count}"]))
        measure = f"failed {measure_of(kit.family, 'requests')}"
    elif formula.unit is not Unit.PER_SECOND:
        return replace(formula, measure=f"peak {measure}", summary="max")
    elif not _is_rate(template):
        return None
    elif quantity is Quantity.REQUESTS:
        measure = measure.replace("traffic", "requests")
    template = re.sub(r"\brate\((?=[\w:]+\{)", "increase(", template)
    return Formula(measure, Unit.COUNT, f"round({template})", formula.rank, _ESTIMATE)
