"""Gets the figures for a request, and says what is missing."""

from collections import Counter
from dataclasses import dataclass, field

from opsagent.conversation.roles.query.lines import count_lines
from opsagent.conversation.roles.query.request import QueryRequest
from opsagent.conversation.roles.query.words import MAX_ROWS
from opsagent.conversation.workbench import ResolvedScope
from opsagent.domain.answer import OF_LOGS, Figure, FigureRequest, Measurement, Quantity
from opsagent.domain.events import Context
from opsagent.util.units import listed

_ROWS_UNASKED = 10


@dataclass
class QueryResults:
    request: QueryRequest
    at: ResolvedScope
    context: Context
    measurements: list[Measurement] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def gather(self) -> "QueryResults":
        request = self.request
        for wanted in request.wanted:
            if not (found := self._measure(wanted)):
                continue
            self._note_missing(wanted, found.figures)
            is_table = request.top or not (request.services or wanted.quantity in OF_LOGS)
            if found.figures:
                self._keep(self._ranked(found) if is_table and len(found.figures) > 1 else found)
        return self

    def _measure(self, wanted: FigureRequest) -> Measurement | None:
        request, sources = self.request, self.at.sources
        is_of_logs = wanted.quantity in OF_LOGS
        if sources.figures and not is_of_logs:
            figures = sources.figures.figures(
                wanted, request.services, request.window, self.context
            )
            return Measurement(start=request.start, end=request.end, figures=tuple(figures))
        if sources.logs and is_of_logs:
            return count_lines(wanted.quantity, request, self.at, self.context)
        if sources.logs and wanted.quantity is Quantity.ERRORS:
            return count_lines(Quantity.ERROR_LINES, request, self.at, self.context)
        kind, flag = ("logs", "--loki") if is_of_logs else ("metrics", "--prometheus")
        self.remarks.append(
            f"There are no {kind} to read {wanted.name} from. Give {flag} or --from."
        )
        return None

    def _keep(self, found: Measurement) -> None:
        """Figures that are not ranked share one chart."""
        last = self.measurements[-1] if self.measurements else None
        if last and not (last.ranked or found.ranked):
            joined = {"figures": last.figures + found.figures, "lines": last.lines + found.lines}
            self.measurements[-1] = last.model_copy(update=joined)
        else:
            self.measurements.append(found)

    def _ranked(self, found: Measurement) -> Measurement:
        [(unit, _)] = Counter(figure.unit for figure in found.figures).most_common(1)
        if others := sorted({one.service for one in found.figures if one.unit is not unit}):
            self.remarks.append(f"Not ranked, as measured in another unit: {listed(others)}.")
        sign = 1 if self.request.ascending else -1
        rows = [figure for figure in found.figures if figure.unit is unit]
        rows.sort(key=lambda figure: (sign * figure.value, figure.service))
        most = self.request.top or _ROWS_UNASKED
        if len(rows) > most and self.request.top in (None, MAX_ROWS):
            self.remarks.append(f"These are {most} of {len(rows)}. Name a service for its own.")
        return found.model_copy(update={"figures": tuple(rows[:most]), "ranked": True})

    def _note_missing(self, wanted: FigureRequest, figures: tuple[Figure, ...]) -> None:
        request, source = self.request, self.at.sources.figures
        missing = [one for one in request.services if one not in {f.service for f in figures}]
        if not missing and figures:
            return
        what = "log lines" if wanted.quantity in OF_LOGS else f"data on {wanted.name}"
        whose = listed(missing) if missing else "any service"
        remark = f"There {'are' if wanted.quantity in OF_LOGS else 'is'} no {what} for {whose}"
        remark += " in that window."
        if wanted.statistic and source:
            other = source.figures(
                FigureRequest(quantity=wanted.quantity), missing, request.window, self.context
            )
            if measures := sorted({figure.measure for figure in other}):
                remark += f" The source has {listed(measures)}."
        self.remarks.append(remark)
