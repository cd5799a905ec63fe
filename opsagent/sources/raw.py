"""Sends the user's own PromQL and LogQL to each tenant of a server, and masks the results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from opsagent.domain.events import Context
from opsagent.domain.logs import LogLine
from opsagent.domain.signals import Series, Signal
from opsagent.errors import QueryRefusedError, UsageError
from opsagent.http.client import HttpClient
from opsagent.masking import map_strings
from opsagent.sources.loki import raw as logql
from opsagent.sources.loki.api import Budget, Limits, LokiApi
from opsagent.sources.prometheus.api import Row
from opsagent.sources.prometheus.raw import run_promql, versions_at
from opsagent.sources.prometheus.source import DirectPromql
from opsagent.sources.protocols import Language, RawResult, RunningVersion
from opsagent.util.text import MASK, one_line
from opsagent.util.units import Span, Unit, listed

_MAX_SERIES, _MAX_LINES = 20, 20
_MAX_QUERY_LENGTH, _MAX_LABELS_LENGTH = 2000, 200


@dataclass(frozen=True)
class LiveQueries:
    """The clients are keyed by tenant, which is "" if there is only one."""

    prometheus: Mapping[str, HttpClient]
    loki: Mapping[str, HttpClient]
    direct: Sequence[DirectPromql]
    budget: Budget
    mask: Callable[[str], str]
    narrowed: bool  # --label or --namespace was given

    def run(self, language: Language, query: str, window: Span, context: Context) -> RawResult:
        if len(query) > _MAX_QUERY_LENGTH:
            raise UsageError(f"The query is over {_MAX_QUERY_LENGTH:,} characters.", "Shorten it.")
        if MASK in query:  # it would match nothing, which would read as "there are none"
            raise UsageError(
                "The query was not run, as part of it looks like a secret and was masked.",
                "Leave that part out.",
            )
        clients = self.prometheus if language is Language.PROMQL else self.loki
        if not clients:
            raise language.no_server()
        try:
            result = self._run(language, clients, query, window, context)
        except QueryRefusedError as error:
            reason = one_line(error.server_message or error.problem, 300).rstrip(".")
            raise UsageError(f"The server refused that {language}: {reason}.") from None
        unfiltered = ["It was run as written, without --label or --namespace."] * self.narrowed
        return result._replace(remarks=[*result.remarks, *unfiltered])

    def versions(self, at: float, context: Context) -> list[RunningVersion]:
        return [
            RunningVersion(*(one_line(self.mask(text), _MAX_QUERY_LENGTH) for text in version))
            for server in self.direct
            for version in versions_at(server, at, context)
        ]

    def _run(
        self,
        language: Language,
        clients: Mapping[str, HttpClient],
        query: str,
        window: Span,
        context: Context,
    ) -> RawResult:
        if language is Language.LOGQL and logql.gives_lines(query):
            return self._lines(clients, query, window, context)
        series, hidden = list[Series](), set[str]()
        for tenant, client in clients.items():
            if language is Language.PROMQL:
                rows = run_promql(client, query, window, _MAX_SERIES + 1, context)
            else:
                api = LokiApi(client, context, Limits(), self.budget)
                rows, names = logql.run_metric_query(api, query, window)
                hidden |= names
            series += [self._series(row, tenant, query) for row in rows]
        series.sort(key=lambda one: (-one.times[-1], -one.values[-1], one.service))
        remarks = [f"There are more series. These are the {_MAX_SERIES} highest."]
        remarks *= len(series) > _MAX_SERIES
        if hidden:
            remarks.append(f"Masked, as cut out of lines by the query: {listed(sorted(hidden))}.")
        return RawResult(series[:_MAX_SERIES], None, remarks)

    def _lines(
        self, clients: Mapping[str, HttpClient], query: str, window: Span, context: Context
    ) -> RawResult:
        lines = [
            LogLine(
                entry.nanoseconds / 1e9, self._origin(entry.labels, query), self.mask(entry.text)
            )
            for client in clients.values()
            for api in [LokiApi(client, context, Limits(), self.budget)]
            for entry in logql.last_lines(api, query, window, _MAX_LINES + 1)
        ]
        remarks = ["Earlier lines match too."] * (len(lines) > _MAX_LINES)
        return RawResult((), sorted(lines, key=attrgetter("time"))[-_MAX_LINES:], remarks)

    def _origin(self, labels: Mapping[str, str], query: str) -> str:
        """Name a line's stream by the labels that the query selects by, and not all it parsed."""
        selector = query.partition("}")[0]
        chosen = {
            name: value for name, value in labels.items() if name in logql.labels_in(selector)
        }
        return one_line(" ".join(map_strings(chosen, self.mask).values()), _MAX_LABELS_LENGTH)

    def _series(self, row: Row, tenant: str, query: str) -> Series:
        labels = map_strings(row.labels | ({"tenant": tenant} if tenant else {}), self.mask)
        name = labels.pop("__name__", "")
        pairs = ", ".join(f"{key}={value}" for key, value in sorted(labels.items()))
        shown = one_line(f"{name}{{{pairs}}}" if pairs else name or "result", _MAX_LABELS_LENGTH)
        return Series(shown, Signal.OTHER, "value", Unit.UNKNOWN, row.times, row.values, query)
