"""Tempo's search, tag values and trace by id, for machines that have no real Tempo."""

import json
import re
from urllib.parse import parse_qsl, urlsplit

from tests.plugins.traces.readers.examples import as_otlp, by_trace

_TOKEN = r'"(?:[^"\\]|\\.)*"|&&|\|\||[{}]|>=|=|[\w.]+'


def span_sets(query):
    """The part of TraceQL that the reader needs: `{ a = b || … } && …`."""
    tokens = re.findall(_TOKEN, query)
    assert not re.sub(_TOKEN, "", query).strip(), query
    sets = []
    while tokens:
        assert tokens[0] == "{", query
        end = tokens.index("}")
        sets.append([_condition(*tokens[n : n + 3]) for n in range(1, end, 4)])
        tokens = tokens[end + 2 :]
    return sets


def _condition(field, operator, value):
    match field, operator:
        case "resource.service.name", "=":
            return lambda span: span.service == json.loads(value)
        case "status", "=":
            return lambda span: span.failed == (value == "error")
        case "duration", ">=":
            return lambda span: span.seconds * 1e6 >= int(value.removesuffix("us"))
    assert field.startswith("span."), field
    return lambda span: False


class FakeTempo:
    def __init__(self, by_tenant):
        self.stores = {tenant: by_trace(spans) for tenant, spans in by_tenant.items()}
        self.asked = []

    def respond(self, request):
        url = urlsplit(request.path)
        params = dict(parse_qsl(url.query))
        self.asked.append((url.path, params))
        if (store := self.stores.get(request.headers.get("X-Scope-OrgID"))) is None:
            return request.answer(401, "no org id")
        start, end = int(params.get("start", 0)), int(params.get("end", 2**32))
        if end <= start:
            return request.answer(400, "http parameter start must be before end")
        if url.path == "/api/search/tag/service.name/values":
            # Tempo leaves out the blocks that are outside the range, and this store is one block.
            block = [span for spans in store.values() for span in spans]
            times = [span.start for span in block]
            in_range = start <= max(times) and end >= min(times)
            names = sorted({span.service for span in block if in_range})
            return request.answer(200, {"metrics": {}} | ({"tagValues": names} if names else {}))
        if url.path == "/api/search":
            found = self._search(store, span_sets(params["q"]), start, end)[: int(params["limit"])]
            return request.answer(200, {"metrics": {}} | ({"traces": found} if found else {}))
        if spans := store.get(url.path.removeprefix("/api/traces/").zfill(32)):
            return request.answer(200, as_otlp(spans, tempo=True))
        return request.answer(404, "")

    def _search(self, store, sets, start, end):
        return [
            {"traceID": trace.lstrip("0"), "startTimeUnixNano": str(int(spans[0].start * 10**9))}
            for trace, spans in reversed(store.items())
            if spans[0].start <= end and spans[0].start + spans[0].seconds >= start
            if all(
                not terms or any(fits(span) for fits in terms for span in spans) for terms in sets
            )
        ]
