import pytest

from opsagent.errors import ToolRefusedError
from opsagent.sources.prometheus.promql import check_query
from opsagent.util.units import Span

SPAN = Span(0, 6300)


def test_the_longest_range_follows_the_span():
    check_query("sum by (a) (rate(x[30m]))", SPAN)
    with pytest.raises(ToolRefusedError, match="too long"):
        check_query("sum by (a) (rate(x[30m]))", Span(0, 600))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("sum(", "not PromQL"),
        ("vector(1)", "needs a metric name"),
        ('{job="a"}', "needs a metric name"),
        ('x + rate({__name__=~".+"}[1m])', "needs a metric name"),
        ('topk(scalar({job="a"}), x)', "needs a metric name"),
        ("rate(x[30d])", "at most \\[1h\\]"),
        ("max_over_time(rate(x[1m])[1h:1s])", "Subqueries"),
        ("rate(x[1m] offset 1w)", "leave the window"),
        ("x @ 1000", "leave the window"),
        ('label_replace(x, "a", "$1", "mail", "(.*)@.*")', "label_replace"),
        ("a + b + c + d + e", "over 4 selectors"),
        ("(" * 700, "over 600 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_says_what_to_change(query, message):
    with pytest.raises(ToolRefusedError, match=message):
        check_query(query, SPAN)
