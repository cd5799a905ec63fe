"""Seeded traces of a small system, into which a test puts a fault."""

import json
import random
from dataclasses import dataclass, field
from itertools import starmap

from opsagent.domain.events import Context
from opsagent.plugin import Assignment, Host, ListFeed, Scope
from opsagent.util.concurrency import Deadline
from opsagent_traces import TraceAgent
from opsagent_traces.model import ROOT, SpanKind, Trace, TraceSpan
from tests.support.telemetry import ONSET

SCOPE = Scope(
    start=ONSET - 900, end=ONSET + 1800, baseline_start=ONSET - 4500, timezone="UTC", focus=ONSET
)
CALLEES = {"web": ["api", "auth"], "api": ["stock", "price"]}
OTLP_KINDS = {SpanKind.SERVER: 2, SpanKind.CLIENT: 3}


@dataclass
class Behaviour:
    """How the system behaves for one request. Each field is by service."""

    own: dict = field(default_factory=dict)
    network: dict = field(default_factory=dict)  # added to every call to it or from it
    failing: dict = field(default_factory=dict)
    queries: dict = field(default_factory=dict)
    query_seconds: dict = field(default_factory=dict)
    callees: dict = field(default_factory=dict)
    operation: dict = field(default_factory=dict)


def traces(faulty=None, *, usual=None, since=0, until=9e9, every=6, cover=(-4500, 1800), **style):
    """Generate traces that behave as `faulty` from `since` to `until`, and else as `usual`.

    Each is a `Behaviour`, or a function that draws one from a `Random`. Times are from the onset.
    """
    system = _System(**style)
    sample = []
    for second in range(*cover, every):
        behaviour = (faulty if since <= second < until else None) or usual or Behaviour()
        system.behaviour = behaviour(system.rng) if callable(behaviour) else behaviour
        system.spans = []
        system.serve("web", ROOT, 0.0)
        sample.append(Trace(time=ONSET + second, id=f"{second + 10**6:032x}", spans=system.spans))
    return sample


class _System:
    def __init__(self, seed=1, noise=0.2, stalls=0.0, skew=None):
        self.rng, self.noise, self.stalls = random.Random(seed), noise, stalls
        self.skew = skew or {}

    def about(self, seconds):
        stall = 0.05 * self.rng.paretovariate(1.2) if self.rng.random() < self.stalls else 0
        return seconds * self.rng.lognormvariate(0, self.noise) + stall

    def serve(self, service, parent, start):
        behaviour, spans, skew = self.behaviour, self.spans, self.skew.get(service, 0)
        me, now = len(spans), start + self.about(behaviour.own.get(service, 0.01))
        failed = self.rng.random() < behaviour.failing.get(service, 0)
        spans.append(None)
        for _ in range(behaviour.queries.get(service, service == "stock")):
            took = self.about(behaviour.query_seconds.get(service, 0.002))
            query = (me, now + skew, took, False, SpanKind.CLIENT, "postgres")
            spans.append(TraceSpan(service, "SELECT items", *query))
            now += took
        end = now
        for callee in (CALLEES | behaviour.callees).get(service, ()):  # side by side
            delay = sum(behaviour.network.get(side, 0) for side in (service, callee))
            gap = self.about(0.002 + delay)
            client = len(spans)
            spans.append(None)
            served = self.serve(callee, client, now + gap / 2)
            call = (me, now + skew, served.seconds + gap, served.failed, SpanKind.CLIENT)
            spans[client] = TraceSpan(service, "GET", *call)
            end, failed = max(end, now + served.seconds + gap), failed or served.failed
        name = behaviour.operation.get(service, f"GET /{service}")
        spans[me] = TraceSpan(
            service, name, parent, start + skew, end - start, failed, SpanKind.SERVER
        )
        return spans[me]


def sweep(sample, scope=SCOPE, metrics=True, feeds=None):
    host = Host(metrics=object() if metrics else None, feeds=feeds or [ListFeed("a list", sample)])
    return TraceAgent(host).sweep(Assignment(None, scope, {}, Context("traces", Deadline(60))))


def abnormal(finding):
    return {(fact.service, fact.signal): fact for fact in finding.evidence if fact.abnormal}


def write_otlp(sample, folder):
    """Write the traces as OTLP lines, and return the flags that read them."""
    folder.mkdir(exist_ok=True)
    lines = (json.dumps({"resourceSpans": list(_resources(trace))}) for trace in sample)
    (folder / "traces.jsonl").write_text("\n".join(lines) + "\n", "utf-8")
    return "--from", folder, "--at", int(ONSET)


def _resources(trace):
    for n, span in enumerate(trace.spans):
        start = round((trace.time + span.offset) * 1e9)
        written = {
            "traceId": trace.id,
            "spanId": f"{n + 1:016x}",
            "parentSpanId": f"{span.parent + 1:016x}" if span.parent >= 0 else "",
            "name": span.operation,
            "kind": OTLP_KINDS[span.kind],
            "startTimeUnixNano": str(start),
            "endTimeUnixNano": str(start + round(span.seconds * 1e9)),
            "status": {"code": 2 if span.failed else 0},
            "attributes": [_attribute("peer.service", span.peer)] if span.peer else [],
        }
        resource = {"attributes": [_attribute("service.name", span.service)]}
        written["attributes"] += starmap(_attribute, trace.attributes.get(span.service, {}).items())
        yield {"resource": resource, "scopeSpans": [{"spans": [written]}]}


def _attribute(key, value):
    return {"key": key, "value": {"stringValue": value}}
