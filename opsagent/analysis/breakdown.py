"""Finds the values of a label or a field, such as one tenant, that hold a service's harm."""

import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_VALUES = 100  # a field with more values, such as an id, is passed over
_MAX_NAMED_VALUES = 3

_MIN_HARM_SHARE = 0.75
_MAX_USUAL_SHARE = 0.85  # a value with nearly all the traffic holds any harm
_MIN_ODDS_RATIO = 10  # a request with the value must be this many times as likely to be harmed
_MIN_LOG_LIKELIHOOD = 12  # about one chance in 100,000, as many fields and values are tried
_MIN_LIFT = 1.15

# These say what happened, or which code logged it. They do not say to whom it happened.
_NOT_A_POPULATION = re.compile(
    r"(?:^|_)(?:level|lvl|levelname|loglevel|severity|priority|status|statuscode|code|result|outcome"
    r"|success|ok|failed|error|err|exception|reason|cause|stack|stacktrace|msg|message|event|action"
    r"|logger|log|caller|source|src|file|filename|line|lineno|func|funcname|function|class|module"
    r"|component|thread|pid|stream|time|ts|timestamp|duration|latency|elapsed|took|ms|bytes|size"
    r"|attempts?|retry|retries|flags|classification|state)(?:_(?:name|text|type|class|kind))?$"
)
_REPLICA = re.compile(r"(?:^|_)(?:version|release|revision|build|track|canary|pod|host|instance)")


class Shares(NamedTuple):
    """One value's amounts. Each is compared with its total over all values of the field."""

    harm: float  # its failures, lost time or lost requests, beyond the usual
    before: float  # its requests or lines before the trouble
    spared: float = 0.0  # its requests or lines that came to no harm during the trouble


@dataclass(frozen=True, slots=True)
class Concentration:
    """The few values of one field that hold most of the harm."""

    field: str
    values: tuple[str, ...]
    harm_share: float
    share_before: float
    usual_share: float  # the higher of its share before, and of what was spared

    @property
    def merit(self) -> float:
        """The information that it gives about the harm. Fewer values are better."""
        return _divergence(self.harm_share, self.usual_share) / math.sqrt(len(self.values))


def may_hold_harm(field: str) -> bool:
    """Return whether a field says whom a request was for or where it ran, and not how it ended."""
    return not _NOT_A_POPULATION.search(_snake_case(field))


def likeliest_values(field: str, shares: Mapping[str, Shares]) -> Concentration | None:
    """Return the few values whose share of the harm is above their usual share, if any is."""
    shares = {value: Shares(*(max(0.0, x) for x in each)) for value, each in shares.items()}
    harm, before, spared = (sum(each[n] for each in shares.values()) for n in range(3))
    if not (2 <= len(shares) <= MAX_VALUES and harm and (before or spared)):
        return None

    def of(values: Sequence[str]) -> Concentration:
        held = [sum(shares[value][n] for value in values) for n in range(3)]
        earlier = held[1] / before if before else 0.0
        usual = max(earlier, held[2] / spared if spared else 0.0)
        return Concentration(field, tuple(sorted(values)), held[0] / harm, earlier, usual)

    # A value that only harmed requests have describes the harm, unless it is a new replica's.
    may_be_new = bool(_REPLICA.search(_snake_case(field)))
    singles = [of([value]) for value, each in shares.items() if may_be_new or any(each[1:])]
    lifted = [one for one in singles if one.harm_share >= max(0.1, _MIN_LIFT * one.usual_share)]
    lifted.sort(key=lambda one: -one.harm_share)
    return of([one.values[0] for one in lifted[:_MAX_NAMED_VALUES]]) if lifted else None


def concentration(
    field: str, shares: Mapping[str, Shares], events: float = math.inf
) -> Concentration | None:
    """Return the values that hold the harm, or None if it is spread as the traffic is.

    `events` is the number of harmed requests or lines behind the amounts, if it is known.
    """
    if not (found := likeliest_values(field, shares)):
        return None
    harm, usual = found.harm_share, found.usual_share
    is_held = harm >= _MIN_HARM_SHARE and usual <= _MAX_USUAL_SHARE
    is_held = is_held and _odds(harm) >= _MIN_ODDS_RATIO * _odds(usual)
    return found if is_held and events * _divergence(harm, usual) >= _MIN_LOG_LIKELIHOOD else None


def best_concentrations(
    found: Iterable[Concentration | None], most: int = 2
) -> list[Concentration]:
    """Return the most telling ones. Of two fields that split the harm alike, one is enough."""
    ranked = sorted(filter(None, found), key=lambda one: (-round(one.merit, 2), *_name_order(one)))
    distinct: dict[Hashable, Concentration] = {}
    for one in ranked:
        distinct.setdefault((round(one.harm_share, 2), round(one.usual_share, 2)), one)
    return [one for one in distinct.values() if one.merit >= ranked[0].merit / 3][:most]


def _name_order(found: Concentration) -> tuple[bool, str]:
    """Put a version before the pod or the host that runs it."""
    return bool(re.search("pod|host|instance|node", found.field.lower())), found.field


def _snake_case(field: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", field).lower().strip("_")


def _odds(share: float) -> float:
    share = min(max(share, 0.005), 0.995)
    return share / (1 - share)


def _divergence(seen: float, expected: float) -> float:
    """Return the log-likelihood ratio for each event, of one share against another."""
    seen, expected = (min(max(share, 0.005), 0.995) for share in (seen, expected))
    return seen * math.log(seen / expected) + (1 - seen) * math.log((1 - seen) / (1 - expected))
