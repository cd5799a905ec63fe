"""What `opsagent doctor` says of a source of traces."""

from collections.abc import Iterator

from opsagent.plugin import (
    Check,
    Context,
    Feed,
    Scope,
    SourceError,
    Status,
    Subject,
    Wanted,
    counted,
)
from opsagent_traces.trace import MISSING, Trace

_SAMPLE = 20


def check_feed(feed: Feed[Trace], scope: Scope, context: Context) -> Iterator[Check]:
    try:
        services = feed.services(scope.window, context)
        traces = feed.read(Wanted(scope.window, limit=_SAMPLE), context)
    except SourceError as error:
        yield Check.of_error(Subject.AGENTS, error)
        return
    known = counted(len(services), "service")
    if not traces and not services:
        yield _warning(
            f"{feed.name} has no traces.",
            "Check that services send spans there, and the tenant if it has several.",
        )
    elif not traces:
        yield _warning(
            f"{feed.name} knows {known}, but has no traces in the window.",
            "Try another time, and check how long it keeps traces and what share is sampled.",
        )
    else:
        yield Check(Subject.AGENTS, Status.OK, f"{feed.name} has traces of {known}.")
    broken = sum(any(span.parent == MISSING for span in trace.spans) for trace in traces)
    if 2 * broken > len(traces):
        yield _warning(
            f"In {broken} of {counted(len(traces), 'trace')} from {feed.name}, a span's parent is "
            "missing, which hides calls.",
            "Have every service and proxy send its spans there, and follow its caller's sampling.",
        )


def _warning(text: str, fix: str) -> Check:
    return Check(Subject.AGENTS, Status.WARNING, text, fix)
