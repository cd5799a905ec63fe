"""Asks a query that is over a server's limit again, for groups of one label's values."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from opsagent.errors import QueryRefusedError
from opsagent.sources.matchers import any_of
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.limits import Answers, in_groups, narrower_may_fit
from opsagent.sources.prometheus.promql import Dialect, QueryShape
from opsagent.util.units import Span


@dataclass(frozen=True)
class SplitQuery:
    """A query for one selector's series, whose rows keep each of the `labels`."""

    api: PrometheusApi
    dialect: Dialect
    span: Span
    selector: str  # a template
    labels: Iterable[str]  # to split by, best first
    ask: Callable[..., list[Row]]  # runs the query, with any further matchers

    def answers(self) -> tuple[str, Answers[str, Row]]:
        """Return the label that the query was split by, if any, and what its values gave."""
        try:
            return "", Answers(self.ask())
        except QueryRefusedError as error:
            if not (split := narrower_may_fit(error) and self._dividing_label()):
                raise
        label, values = split
        # The empty value selects the series that lack the label.
        return label, in_groups(
            [*values, ""], lambda group: self.ask(any_of(label, group)), len(values) // 2
        )

    def rows(self) -> list[Row]:
        """Return all rows, or raise the error of a part that could not be read."""
        _, answers = self.answers()
        if answers.error:
            raise answers.error
        return answers.results

    def _dividing_label(self) -> tuple[str, list[str]] | None:
        selector = self.dialect.selector(self.selector, QueryShape([], [], 0, 0))
        for label in (label for label in self.labels if label in self.dialect.labels):
            with suppress(QueryRefusedError):
                self.ask(any_of(label, [""]))  # the series that lack it must fit in one query
                values = set()
                for stored in self.dialect.spellings(label):
                    try:
                        values |= self.api.label_values(stored, self.span, [selector])
                    except QueryRefusedError:  # the limit on series may apply here too
                        values |= self.api.label_values(stored, self.span, [])
                if len(values) > 1:
                    return label, sorted(values)
        return None
