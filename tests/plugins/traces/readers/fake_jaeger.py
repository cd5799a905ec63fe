"""A stand-in for a Jaeger that has only /api/v3, written from the gateway in Jaeger's source."""

import json
from collections import defaultdict
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit

from tests.plugins.traces.readers.examples import as_otlp


class FakeJaeger:
    """`storage` may be cassandra or clickhouse. Releases before 2.19 ignore the attributes."""

    def __init__(self, spans, storage="memory", reads_attributes=True):
        self.storage, self.reads_attributes = storage, reads_attributes
        self.traces = defaultdict(list)
        for span in sorted(spans, key=lambda span: -span.start):
            self.traces[span.trace].append(span)

    def respond(self, request):
        url = urlsplit(request.path)
        if url.path == "/api/v3/services":
            names = {span.service for spans in self.traces.values() for span in spans}
            return request.answer(200, {"services": sorted(names)})
        try:
            if url.path == "/api/v3/traces":
                spans = self._search(dict(parse_qsl(url.query)))
            elif url.path.startswith("/api/v3/traces/"):
                spans = self.traces.get(url.path.rpartition("/")[2].zfill(32))
            else:
                return request.answer(404, "404 page not found")
        except NotImplementedError as error:
            return request.answer(500, {"error": {"httpCode": 500, "message": str(error)}})
        if not spans:
            return request.answer(404, {"error": {"httpCode": 404, "message": "No traces found"}})
        return request.answer(200, {"result": as_otlp(spans)})

    def _search(self, query):
        start, end = (
            datetime.fromisoformat(query[f"query.start_time_{edge}"]).timestamp()
            for edge in ("min", "max")
        )
        assert start < end
        attributes = json.loads(query.get("query.attributes", "{}"))
        failed = self.reads_attributes and attributes == {"error": "true"}
        seconds = float(query.get("query.duration_min", "0s").removesuffix("s"))
        if failed and seconds and self.storage == "cassandra":
            raise NotImplementedError("cannot query for duration and tags simultaneously")

        def matches(span):
            tagged = span.failed and self.storage != "clickhouse"
            fits = start <= span.start <= end and span.seconds >= seconds
            return span.service == query["query.service_name"] and fits and (tagged or not failed)

        found = [spans for spans in self.traces.values() if any(map(matches, spans))]
        return [span for spans in found[: int(query["query.num_traces"])] for span in spans]
