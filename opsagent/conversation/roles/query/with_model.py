"""Where the rules fall short, a model fills in the request or writes PromQL. It gives no number."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from opsagent.agents.tool_loop import fitted
from opsagent.conversation.roles.query.words import MAX_ROWS
from opsagent.conversation.turn import ModelHandoff, Turn
from opsagent.conversation.voice import RoleTool
from opsagent.conversation.workbench import ResolvedScope
from opsagent.domain.answer import Figure, Measurement, Over, Quantity
from opsagent.domain.signals import Series
from opsagent.errors import QueryRefusedError, ToolRefusedError
from opsagent.sources.in_memory import curve_of
from opsagent.util.text import one_line
from opsagent.util.units import Span, Unit, counted

_MAX_SERIES = 10


class ModelRequest(ModelHandoff):
    quantities: list[Quantity] = Field(default_factory=list)
    percentile: float | None = Field(default=None, ge=1, le=99.99)
    over: Over = Over.WHOLE
    services: list[str] = Field(default_factory=list)
    top: int | None = Field(default=None, ge=1, le=MAX_ROWS)
    promql: str | None = None


class NamePart(BaseModel):
    contains: str = Field(default="", max_length=100)


class PromqlTrial(BaseModel):
    promql: str


@dataclass(frozen=True)
class QueryModel:
    turn: Turn
    at: ResolvedScope
    window: Span

    def fill(self, services: tuple[str, ...]) -> ModelRequest | None:
        if not (voice := self.turn.voice):
            return None
        known = fitted(self.at.names.known, voice.room // 2)
        text = f"Services: {', '.join(known)}\nIf none is named: {', '.join(services) or 'all'}"
        text += f"\nThe window is {self.window.seconds:.0f}s long."
        tools = [
            RoleTool("find_metric_names", "Metric names with this part.", NamePart, self._names),
            RoleTool("try_promql", "The series that a query gives.", PromqlTrial, self._try),
        ]
        return voice.consult(
            self.turn.question, text, ModelRequest, tools * bool(self.at.sources.promql)
        )

    def measure(self, promql: str) -> Measurement | None:
        """None, and a gap, where the query is refused."""
        try:
            found = self._evaluate(promql)
        except (ToolRefusedError, QueryRefusedError) as refusal:
            self.turn.context.note_gap(f"The model's query was not run: {refusal.problem}")
            return None
        figures = sorted(map(self._figure, found), key=lambda figure: -figure.value)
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
        if not self.at.sources.promql:
            raise ToolRefusedError("These sources take no PromQL.")
        return self.at.sources.promql.evaluate(promql, self.window, self.turn.context)

    def _names(self, asked: NamePart) -> list[str]:
        assert self.at.sources.metrics
        names = self.at.sources.metrics.metric_names(self.window, self.turn.context)
        return sorted(name for name in names if asked.contains.lower() in name.lower())

    def _try(self, asked: PromqlTrial) -> list[str]:
        found = self._evaluate(asked.promql)
        shown = (one_line(str(dict(series.labels)), 200) for series in found[:_MAX_SERIES])
        return [counted(len(found), "series", "series"), *shown]
