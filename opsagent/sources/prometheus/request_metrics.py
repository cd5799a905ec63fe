"""Finds the requests that no family covers, by their shape: a counter or timer with a status.

A name can only count against a metric, by saying that it is about something else.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

from opsagent.sources.metric_names import outcome_of, seconds_per_unit, words_for, words_in
from opsagent.sources.prometheus.catalogue import Family
from opsagent.sources.prometheus.shapes import ENDPOINT_LABELS, Shapes
from opsagent.sources.prometheus.statuses import ERROR_TYPE

_MAX_FAMILIES = 40
_MAX_TIMERS = 3


def request_families(names: Collection[str], shapes: Shapes) -> dict[str, Family]:
    """Make up a family for each of these metrics that counts incoming requests, likeliest first."""
    timers = [
        base
        for name in sorted(names)
        if (base := name.removesuffix("_count")) != name and f"{base}_sum" in names
        if _is_timer(base) and _is_incoming(name, shapes)
    ]
    counters = [name for name in names if _is_counter(name, names)]
    counting = [
        name
        for name in (*counters, *(f"{timer}_count" for timer in timers))
        if _has_status(name, shapes) and _is_incoming(name, shapes)
    ]
    if len(counting) > 1:
        counting.sort(key=lambda name: (*_doubts(name, shapes), name not in counters, name))
    families = {}
    for name in counting[:_MAX_FAMILIES]:
        own = [] if name in counters else [name.removesuffix("_count")]
        alike = list(_timers_of(name, timers))[:_MAX_TIMERS]
        if len(alike) > 1 and not own:
            alike.sort(key=lambda timer: f"{timer}_count" not in shapes.with_endpoint)
        durations = own or alike
        unitless = [timer for timer in durations if not seconds_per_unit(timer)]
        families[name] = Family(
            requests=() if own else (name,),
            duration=tuple(durations),
            finer=_finer(durations[0], alike, shapes) if durations else (),
            unit="ms" if unitless and shapes.counts_milliseconds(unitless[0]) else "s",
            protocol="gRPC" if "rpc" in name.lower() else "",
            endpoint=ENDPOINT_LABELS,
        )
    # Another service may have such a timer without the counter.
    for family in [family for family in families.values() if family.requests and family.duration]:
        alone = family.model_copy(update={"requests": (), "finer": ()})
        families.setdefault(f"{family.duration[0]}_count", alone)
    return families


def is_about_calls_out(name: str, names_a_peer: bool) -> bool:
    """Return whether the service made the calls that a metric counts, and did not answer them."""
    side = _last_side(name)
    return side == "outgoing" or (names_a_peer and side != "incoming")


def is_about_a_store(name: str) -> bool:
    return _last_side(name) == "store"


def _last_side(name: str) -> str | None:
    """The last word that takes a side decides, as a prefix may just be the service's name."""
    sides = ("incoming", "outgoing", "store")
    words = reversed(words_in(name))
    return next((side for word in words for side in sides if word in words_for(side)), None)


def _is_incoming(name: str, shapes: Shapes) -> bool:
    words = words_in(name)
    # The words well before "http" are the service's name, as in message_service_http_requests.
    words = words[max(0, words.index("http") - 1) :] if "http" in words else words
    # A counter of failures alone would be an error rate of 100%.
    if any(word in words_for("not-requests") or outcome_of(word) is not None for word in words):
        return False
    return not (is_about_a_store(name) or is_about_calls_out(name, name in shapes.with_peer))


def _has_status(name: str, shapes: Shapes) -> bool:
    """Jobs and payments also end in "ok" or "failed", so only an HTTP status is proof by itself."""
    if not set(shapes.status_labels.get(name, ())) - {ERROR_TYPE}:
        return False
    return bool(words_for("requests") & set(words_in(name))) or name in shapes.with_http_status


def _is_counter(name: str, names: Collection[str]) -> bool:
    words = words_in(name)
    if seconds_per_unit(name) or words_for("duration") & set(words):
        return False
    if name.endswith("_count") and f"{name.removesuffix('_count')}_sum" in names:
        return False
    is_part = name.endswith(("_bucket", "_sum", "_max", "_created"))
    return not is_part and ("total" in words or not words_for("counter").isdisjoint(words[-1:]))


def _is_timer(base: str) -> bool:
    words = words_in(base)
    return bool(
        seconds_per_unit(base)
        or words_for("duration") & set(words)
        or words_for("counter").intersection(words[-1:])  # Micrometer's http_server_requests
    )


def _doubts(name: str, shapes: Shapes) -> tuple[bool, ...]:
    words = set(words_in(name))
    return (
        _last_side(name) != "incoming" and "http" not in words,
        not words & words_for("requests"),
        name not in shapes.with_endpoint,
    )


def _timers_of(counter: str, timers: Sequence[str]) -> Iterator[str]:
    """Yield the timers of the same requests, and not of one phase of them, such as queueing."""
    plain = words_for("requests") | words_for("duration") | words_for("filler")
    words = words_in(counter)
    prefix = list(takewhile(lambda word: word not in plain, words)) or words[:1]
    for timer in timers:
        others = words_in(timer)
        same_protocol = ("rpc" in timer.lower()) == ("rpc" in counter.lower())
        extra = {word for word in others if word not in words and not seconds_per_unit(word)}
        if others[: len(prefix)] == prefix and same_protocol and extra <= plain:
            yield timer


def _finer(timer: str, alike: Sequence[str], shapes: Shapes) -> tuple[str, ...]:
    """Return the one of `alike` that has the most buckets, if that is more than `timer` has."""
    if not (others := [other for other in alike if other != timer]):
        return ()
    finest = max([timer, *others], key=lambda name: len(shapes.bounds(name)))
    return () if finest == timer else (finest,)
