"""Masks every string in a feed's records, whatever their shape."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from functools import lru_cache
from typing import Any

from opsagent.domain.events import Context
from opsagent.errors import SourceError
from opsagent.sources.feeds import Feed, Record, Wanted
from opsagent.util.text import MASK, one_line
from opsagent.util.units import Span

_PLAIN = frozenset({int, float, bool, type(None)})


def with_text(value: Any, shown: Callable[[str], str]) -> Any:
    """Dumped fields, with `shown` applied to each string in them."""
    if isinstance(value, str):
        return value if isinstance(value, Enum) else shown(value)
    if isinstance(value, dict):
        return {with_text(key, shown): _under(key, one, shown) for key, one in value.items()}
    if isinstance(value, tuple | list | set | frozenset):
        items = [one if type(one) in _PLAIN else with_text(one, shown) for one in value]
        return tuple(items) if isinstance(value, tuple) else type(value)(items)
    return value


def _under(key: object, value: Any, shown: Callable[[str], str]) -> Any:
    # A name can be all that marks its value as a secret.
    if value and type(value) is str and shown(probe := f"{key}=value") != probe:
        return MASK
    return with_text(value, shown)


class MaskedFeed(Feed[Record]):
    def __init__(self, feed: Feed[Record], mask: Callable[[str], str]) -> None:
        self.name, self.extent, self._feed = one_line(mask(feed.name)), feed.extent, feed
        self._shown = lru_cache(None)(mask)
        self._original: dict[str, str] = {}

    def services(self, span: Span, context: Context) -> set[str]:
        names = {self._shown(str(name)): name for name in self._feed.services(span, context)}
        self._original |= names
        return set(filter(None, map(one_line, names)))

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        services = tuple(self._original.get(name, name) for name in wanted.services)
        context.last_source = self.name
        return list(map(self._masked, self._feed.read(replace(wanted, services=services), context)))

    def _masked(self, record: object) -> Record:
        if not isinstance(record, Record):
            raise SourceError(f"{self.name} gave {type(record).__name__}, not a Record.")
        fields = record.model_dump(warnings=False)
        shown = with_text(fields, self._shown)
        return record if shown == fields else record.model_validate(shown)
