"""Which traces to read: a bounded number, chosen by time alone so that rates hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from opsagent.plugin import Context, Feed, Scope, SourceError, Span, Wanted, attempt
from opsagent_traces.trace import Trace

_IN_BASELINE, _IN_WINDOW, _AROUND_FOCUS = 100, 250, 150
_FOCUS_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Sampler:
    feeds: Sequence[Feed[Trace]]
    scope: Scope
    context: Context

    @property
    def source(self) -> str:
        return " and ".join(feed.name for feed in self.feeds)

    def sample(self, services: tuple[str, ...] = ()) -> list[Trace]:
        """Empty where the window has none."""
        scope = self.scope
        if not (traces := self.read(Wanted(scope.window, services, _IN_WINDOW))):
            return []
        more = {}
        if scope.baseline_start < scope.start:
            baseline = Span(scope.baseline_start, scope.start)
            more["before the window"] = Wanted(baseline, services, _IN_BASELINE)
        # A sample that is far from full already holds all that there is.
        if scope.focus and len(traces) > _IN_WINDOW / 2:
            near = Span(scope.focus - _FOCUS_SECONDS, scope.focus + _FOCUS_SECONDS)
            if 0 < (near := near.within(scope.window)).seconds < scope.window.seconds:
                more["near the time asked about"] = Wanted(near, services, _AROUND_FOCUS)
        for when, wanted in more.items():
            read = partial(self.read, wanted)
            traces += attempt(f"read the traces {when}", read, self.context) or []
        return _distinct(traces)

    def read(self, wanted: Wanted, context: Context | None = None) -> list[Trace]:
        """Fails only where every feed does."""
        context, errors = context or self.context, []
        traces: list[Trace] = []
        for feed in self.feeds:
            try:
                traces += feed.read(wanted, context)
            except SourceError as error:
                errors.append(error)
        if errors and len(errors) == len(self.feeds):
            raise errors[0]
        for failure in errors:
            context.note_gap(f"Could not read some of the traces: {failure}", partial=True)
        return _distinct(traces)


def _distinct(traces: list[Trace]) -> list[Trace]:
    """Of two copies, the one with more spans."""
    fullest = {trace.id: trace for trace in sorted(traces, key=lambda one: len(one.spans))}
    return sorted((one for one in fullest.values() if one.spans), key=lambda one: one.time)
