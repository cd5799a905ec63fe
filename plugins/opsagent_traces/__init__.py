"""trace-agent finds where time went and where errors begin, from a sample of traces.

Every run imports this file, so the analysis is imported only when it is used.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opsagent.plugin import (
    Agent,
    Assignment,
    Check,
    Context,
    Evidence,
    Feed,
    Finding,
    Lead,
    Scope,
    Setup,
    Tool,
)
from opsagent_traces import feeds
from opsagent_traces.model import Trace

if TYPE_CHECKING:
    from opsagent.plugin import DataFile, Simulation
    from opsagent_traces.tools import TraceTools


class TraceAgent(Agent):
    id = "trace-agent"
    description = (
        "Reads traces to find where time went (a service itself, its database or the network), "
        "where errors begin, and which calls changed."
    )
    settings = feeds.SETTINGS
    record = Trace
    _sampled: Sequence[Trace] = ()  # by the sweep

    def unavailable(self) -> str | None:
        if self.host.feeds:
            return None
        return "No traces were given. Set jaeger.url or tempo.url, or give spans to --from."

    def sweep(self, assignment: Assignment) -> Finding:
        from opsagent_traces.namespaces import crowded_out, in_scope
        from opsagent_traces.sampling import Sampler
        from opsagent_traces.sweep import sweep

        sampler = Sampler(self.host.feeds, assignment.scope, assignment.context)
        assignment.context.asked_about = tuple(assignment.scope.services)
        is_alone = self.host.metrics is None
        sampled = sampler.thorough_sample() if is_alone else sampler.sample()
        self._sampled = in_scope(sampled, self.host)
        if is_alone:
            assignment.context.gaps += crowded_out(sampled, self._sampled, assignment.scope)
        return sweep(sampler, list(self._sampled), vital_signs=is_alone)

    def details(self, lead: Lead) -> Sequence[Evidence]:
        tools = self._tools(lead)
        return [f for s in lead.suspects for f in tools.breakdown(s.service, list(self._sampled))]

    def instructions(self) -> str:
        return Path(__file__).with_name("prompt.md").read_text("utf-8").strip()

    def tools(self, lead: Lead) -> Sequence[Tool]:
        return self._tools(lead).all()

    def _tools(self, lead: Lead) -> "TraceTools":
        from opsagent_traces.sampling import Sampler
        from opsagent_traces.tools import TraceTools

        return TraceTools(Sampler(self.host.feeds, lead.scope, lead.context), lead)

    def check(self, scope: Scope, context: Context) -> Iterable[Check]:
        return feeds.check_feeds(self.host.feeds, scope, context)

    @classmethod
    def live_feeds(cls, setup: Setup) -> Sequence[Feed[Trace]]:
        return feeds.live_feeds(setup)

    @classmethod
    def reads(cls, file: "DataFile") -> bool:
        return feeds.is_span_file(file)

    @classmethod
    def file_feeds(cls, files: Sequence["DataFile"]) -> Sequence[Feed[Trace]]:
        return feeds.file_feeds(files)

    @classmethod
    def demo_feeds(cls, shop: "Simulation") -> Sequence[Feed[Trace]]:
        from opsagent_traces.demo import DemoFeed

        return [DemoFeed(shop)] if shop.traced else []
