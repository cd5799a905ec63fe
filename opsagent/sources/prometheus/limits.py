"""Recognises a server's limits on a query, and asks for a long list in groups that fit them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from opsagent.errors import OutOfTimeError, QueryRefusedError, SourceError

# The texts are those of Prometheus, Mimir, Cortex, Thanos and VictoriaMetrics.
_TOO_LONG = re.compile(r"(?i)too many points|maximum resolution|time range.{0,20} exceeds")
_TOO_MUCH_DATA = re.compile(
    r"(?i)too many samples|max(imum)?.{0,20}(samples|chunks|bytes|points)|not enough memory"
    r"|exceeded (samples|chunks|bytes) limit|aggregated (chunks|data) size|failed to send samples"
    r"|err-mimir-max-estimated-|response size exceeds|larger than (the )?max"
)
_TOO_MANY_SERIES = re.compile(
    r"(?i)max(imum)? number of series|exceeded series limit|limit \d+ violated"
    r"|timeseries exceeds|-search\.max(Unique|Series|Response)"
)

# A matcher with more values makes the query long and saves the server little.
MAX_GROUP_SIZE = 40
_ANSWERS_BEFORE_GROWING = 4
# After so many single items in a row, the limit is taken to be too low for any.
_MAX_REFUSED_ALONE = 6

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def shorter_may_fit(error: BaseException) -> bool:
    """Return whether the server may answer the same query for a shorter range."""
    return _says(error, _TOO_LONG, _TOO_MUCH_DATA)


def narrower_may_fit(error: BaseException) -> bool:
    """Return whether the server may answer the same query for fewer series."""
    return _says(error, _TOO_MUCH_DATA, _TOO_MANY_SERIES) and not _says(error, _TOO_LONG)


def _says(error: BaseException, *patterns: re.Pattern[str]) -> bool:
    message = error.server_message if isinstance(error, QueryRefusedError) else ""
    return any(pattern.search(message) for pattern in patterns)


@dataclass
class Answers(Generic[_Item, _Result]):
    """What the groups gave, and which items were not read, for which reason."""

    results: list[_Result] = field(default_factory=list)
    unread: list[_Item] = field(default_factory=list)
    error: SourceError | OutOfTimeError | None = None


def in_groups(
    items: Sequence[_Item], ask: Callable[[Sequence[_Item]], Iterable[_Result]], size: int
) -> Answers[_Item, _Result]:
    """Ask for the items in order, `size` at a time. A group that is over a limit is halved.

    What was answered before a failure or the deadline is kept.
    """
    answers, waiting = Answers[_Item, _Result](), list(items)
    answered = refused_alone = 0
    while waiting and refused_alone < _MAX_REFUSED_ALONE:
        group = waiting[: max(1, min(size, MAX_GROUP_SIZE))]
        try:
            answers.results += list(ask(group))
        except (SourceError, OutOfTimeError) as error:
            if not narrower_may_fit(error):
                answers.error = error
                break
            size, answered = (len(group) + 1) // 2, 0
            if len(group) > 1:
                continue
            answers.unread += group
            answers.error, refused_alone = error, refused_alone + 1
        else:
            answered, refused_alone = answered + 1, 0
            # One large item must not leave all the small ones to be asked for singly.
            if answered % _ANSWERS_BEFORE_GROWING == 0:
                size = 2 * len(group)
        del waiting[: len(group)]
    answers.unread += waiting
    return answers
