"""Has a model read a question about a number that the rules could not, and runs its PromQL."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from opsagent.agents.briefing import lines_that_fit
from opsagent.conversation.query_parse import MAX_ROWS
from opsagent.conversation.state import ModelHandoff, ResolvedScope, RoleTool, Turn
from opsagent.domain.answer import Aggregation, Figure, Measurement, Quantity
from opsagent.domain.signals import Series
from opsagent.errors import QueryRefusedError, ToolRefusedError
from opsagent.sources.in_memory import curve_of
from opsagent.util.text import one_line
from opsagent.util.units import Span, Unit, counted

_MAX_SERIES = 10


class ModelRequest(ModelHandoff):
    """The model's reading of a question: a request, or PromQL. It never gives a number."""

    quantities: list[Quantity] = Field(default_factory=list)
    percentile: float | None = Field(default=None, ge=1, le=99.99)
    over: Aggregation = Aggregation.WHOLE
    services: list[str] = Field(default_factory=list)
    top: int | None = Field(default=None, ge=1, le=MAX_ROWS)
    promql: str | None = None


class _MetricNameSearch(BaseModel):
    contains: str = Field(default="", max_length=100)


class _PromqlTrial(BaseModel):
    promql: str


@dataclass(frozen=True)
class QueryModel:
    """Asks the model to read a question that the rules could not, and runs its PromQL."""

    turn: Turn
    resolved: ResolvedScope
    window: Span

    def read_request(self, services: tuple[str, ...]) -> ModelRequest | None:
        if not (role_model := self.turn.role_model):
            return None
        known = lines_that_fit(self.resolved.names.known, role_model.max_prompt_tokens // 2)
        text = f"Services: {', '.join(known)}\nIf none is named: {', '.join(services) or 'all'}"
        text += f"\nThe window is {self.window.seconds:.0f}s long."
        tools = [
            RoleTool(
                "find_metric_names",
                "Metric names with this part.",
                _MetricNameSearch,
                self._metric_names,
            ),
            RoleTool(
                "try_promql", "The series that a query gives.", _PromqlTrial, self._try_promql
            ),
        ]
        return role_model.consult(
            self.turn.question, text, ModelRequest, tools * bool(self.resolved.sources.promql)
        )

    def measure(self, promql: str) -> Measurement | None:
        """Run the model's query. If it is refused, note a gap and return None."""
        try:
            series = self._evaluate(promql)
        except (ToolRefusedError, QueryRefusedError) as refusal:
            self.turn.context.note_gap(f"The model's query was not run: {refusal.problem}")
            return None
        figures = sorted(map(self._figure, series), key=lambda figure: -figure.value)
        if len(figures) > _MAX_SERIES:
            self.turn.context.note_gap(f"Showing {_MAX_SERIES} of {len(figures)} series.")
        return Measurement(
            start=self.window.start,
            end=self.window.end,
            figures=tuple(figures[:_MAX_SERIES]),
            model_written=True,
        )

    def _figure(self, series: Series) -> Figure:
        labels = one_line(", ".join(f"{k}={v}" for k, v in series.labels.items()), 120)
        return Figure(
            service=series.service,
            measure=f"value of {{{labels}}}" if labels else "value",
            value=float(series.values[-1]),
            unit=Unit.UNKNOWN,
            definition="the last value in the window of a model-written query, run as written "
            "and with no --label; check that it is what you asked",
            query=series.query,
            at=float(series.times[-1]),
            curve=curve_of(series.times, series.values, self.window, series.step),
        )

    def _evaluate(self, promql: str) -> list[Series]:
        if not self.resolved.sources.promql:
            raise ToolRefusedError("These sources take no PromQL.")
        return self.resolved.sources.promql.evaluate(promql, self.window, self.turn.context)

    def _metric_names(self, arguments: _MetricNameSearch) -> list[str]:
        assert self.resolved.sources.metrics
        names = self.resolved.sources.metrics.metric_names(self.window, self.turn.context)
        return sorted(name for name in names if arguments.contains.lower() in name.lower())

    def _try_promql(self, arguments: _PromqlTrial) -> list[str]:
        result = self._evaluate(arguments.promql)
        shown = (one_line(str(dict(series.labels)), 200) for series in result[:_MAX_SERIES])
        return [counted(len(result), "series", "series"), *shown]
