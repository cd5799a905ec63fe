"""What reading Jaeger and reading Tempo have in common."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from opsagent.plugin import Context, Feed, Span, Wanted, counted, listed
from opsagent_traces.readers.assembly import bounded
from opsagent_traces.readers.errand import FetchSession
from opsagent_traces.readers.ids import canonical, is_hex, lot
from opsagent_traces.readers.sampling import Hit, SearchResult, TraceSearch, sample
from opsagent_traces.trace import Trace

if TYPE_CHECKING:
    from opsagent.plugin import JsonApi

MAX_TRACES = 500
# Spans are sent in batches once they end, so of the newest traces only the quick ones are whole.
_SETTLING_SECONDS = 15
_MAX_RARE_SERVICES, _TRACES_A_RARE_SERVICE = 8, 4
_SHARE_FOR_RARE_SERVICES = 0.2


class ServerFeed(Feed[Trace]):
    def __init__(self, api: "JsonApi", tenant: str = "") -> None:
        self._api = api
        self.name = f"{api.name} (tenant {tenant})" if tenant else api.name

    def read(self, wanted: Wanted, context: Context) -> list[Trace]:
        limit = min(MAX_TRACES, MAX_TRACES if wanted.limit is None else wanted.limit)
        if limit <= 0 or wanted.span.seconds < 0:
            return []
        options = {key: value for key, value in wanted.options.items() if key != "id"}
        errand = FetchSession(self.name, context)
        if "id" not in wanted.options:
            whole = TraceSearch(wanted.services, _settled(wanted.span), limit, options)
            traces = self._sample(whole, errand)
        elif is_hex(trace_id := canonical(wanted.options["id"])):
            traces = self._look_up(trace_id, errand)
        else:
            traces = []
        errand.finish()
        suitable = [
            trace
            for trace in traces
            if wanted.span.start <= trace.time <= wanted.span.end and trace.fits(options)
            if not wanted.services or any(map(trace.involves, wanted.services))
        ]
        return bounded(suitable, self.name, context)

    @abstractmethod
    def _targets(
        self, whole: TraceSearch, errand: FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        """What to search in each slice, and the services that the sample ought to show."""

    @abstractmethod
    def _search(
        self, search: TraceSearch, errand: FetchSession, context: Context
    ) -> SearchResult: ...

    @abstractmethod
    def _look_up(self, trace_id: str, errand: FetchSession) -> list[Trace]: ...

    def _fetch(self, hits: Sequence[Hit], errand: FetchSession) -> list[Trace]:
        return [hit.trace for hit in hits if hit.trace]

    def _search_all(
        self, searches: Sequence[TraceSearch], errand: FetchSession
    ) -> list[tuple[TraceSearch, SearchResult]]:
        return errand.each(lambda search, own: self._search(search, errand, own), searches)

    def _sample(self, whole: TraceSearch, errand: FetchSession) -> list[Trace]:
        targets, expected = self._targets(whole, errand)
        hits = sample(whole, targets, lambda searches: self._search_all(searches, errand))
        traces = self._fetch(hits, errand)
        most = int(_SHARE_FOR_RARE_SERVICES * whole.limit / _TRACES_A_RARE_SERVICE)
        if whole.options or not most:
            return traces
        unseen = sorted(set(expected) - services_in(traces), key=lot)
        rare = unseen[: min(most, _MAX_RARE_SERVICES)]
        few = whole._replace(limit=_TRACES_A_RARE_SERVICE * len(rare))
        hits = sample(few, [(one,) for one in rare], lambda s: self._search_all(s, errand), 2)
        held = {trace.id for trace in traces}
        added = self._fetch([hit for hit in hits if hit.id not in held], errand)
        traces = traces[: whole.limit - len(added)] + added
        self._note_unsampled(set(unseen) - set(rare) - services_in(traces), errand)
        return traces

    def _note_unsampled(
        self, services: Iterable[str], errand: FetchSession, what: str = ""
    ) -> None:
        if names := sorted(services):
            errand.context.note_gap(
                f"{self.name} was not searched for {what or 'traces'} of "
                f"{counted(len(names), 'service')}: {listed(names)}. Name one to have it searched."
            )


def services_in(traces: Iterable[Trace]) -> set[str]:
    return {span.service for trace in traces for span in trace.spans}


def _settled(span: Span) -> Span:
    end = time.time() - _SETTLING_SECONDS
    return Span(span.start, end) if span.start < end < span.end else span
