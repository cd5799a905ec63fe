"""Taking a rule's expression apart, with no server."""

import pytest

from opsagent.sources.prometheus.expressions import Expression, UnusableRuleError
from opsagent.util.units import HOUR

POD = {"namespace": "shop", "pod": "api-0"}
BOTH = 'namespace="shop",pod="api-0"'


@pytest.mark.parametrize(
    ("rule", "comparisons"),
    [
        ("x > 5", [(f"x{{{BOTH}}}", ">", 5)]),
        ("(14.4 * 0.01) <= (sum(x))", [("sum(x)", ">=", pytest.approx(0.144))]),
        ("sum by (pod) (x) < -1 # why", [('sum by (pod) (x{pod="api-0"})', "<", -1)]),
        ("max without (pod) (x) == 0", [('max without (pod) (x{namespace="shop"})', "==", 0)]),
        ("sum(x) < sum(x offset 1w) / 2", [("sum(x)", "<", "sum(x offset 1w) / 2")]),
        ("sum(x) > 1 and sum(y) > 2 or sum(z) > 3", [("sum(x)", ">", 1), ("sum(z)", ">", 3)]),
        ("x > 1 unless on (pod) y", [(f"x{{{BOTH}}}", ">", 1)]),
        ("(x > 1) * on (namespace) group_left (pod) y", [('x{namespace="shop"}', ">", 1)]),
        ("absent(x)", []),
        ("x > bool 1", []),
    ],
)
def test_the_final_comparison_is_split_off(rule, comparisons):
    assert Expression(rule).comparisons(POD) == comparisons


@pytest.mark.parametrize(
    ("rule", "query"),
    [
        ("x / on (pod) group_left () y", f'x{{{BOTH}}} / on (pod) group_left () y{{pod="api-0"}}'),
        ("x / scalar(y)", f"x{{{BOTH}}} / scalar(y)"),
        ("x or on () y", f"x or on () y{{{BOTH}}}"),
        ('absent(up{job="a"})', 'absent(up{job="a"})'),
        ("max_over_time(x[1h:1m] offset 5m)", f"max_over_time(x{{{BOTH}}}[1h:1m] offset 5m)"),
        ("rate(x[5m] offset -1m)", f"rate(x{{{BOTH}}}[5m] offset -1m)"),
        ('x{pod="api-0"}', 'x{pod="api-0",namespace="shop"}'),
        (r'sum(x{a=~`\d#`,b="\"\\."})', r'sum(x{a=~`\d#`,b="\"\\."})'),
        ('sum({"a.b", "c.d"="e"})', 'sum({__name__="a.b","c.d"="e"})'),
        (
            r'label_replace(x, "pod", "$1", "id", "(.*)\\.a")',
            r'label_replace(x{namespace="shop"}, "pod", "$1", "id", "(.*)\\.a")',
        ),
    ],
)
def test_a_label_narrows_only_where_it_changes_no_value(rule, query):
    assert Expression(rule).narrowed(POD) == query


def test_a_label_is_never_taken_for_syntax():
    labels = {"pod": '"} or y{a="__text0__', "a} or y{b": "c"}

    assert Expression("x").narrowed(labels) == r'x{pod="\"} or y{a=\"__text0__"}'


@pytest.mark.parametrize(
    "rule",
    [
        '{job="api"} > 1',
        '{__name__=~".+"}',
        "x @ 100",
        "x[99999999999999999999y]",
        "rate(x[5m] offset 999999999y)",
        "(" * 100 + "x" + ")" * 100,
        "+".join(["x"] * 30),
        "x" + "+1" * 2000,
        "label_join(" * 4 + "x" + ', "a", "", "a", "a", "a", "a")' * 4,
        'sum(rate({app="a"} |= "error" [5m])) > 1',
        "__text7__",
        'x{a="b" or c="d"}',
        "",
    ],
)
def test_an_unsafe_or_foreign_expression_is_refused(rule):
    with pytest.raises(UnusableRuleError):
        Expression(rule)


@pytest.mark.parametrize(
    ("rule", "step", "affordable"),
    [
        ("predict_linear(x[6h], 86400) < 0", 15, True),
        ("increase(x[30d]) > 1", 15, False),
        ("increase(x[30d]) > 1", 300, True),
        ("max_over_time(rate(x[1h])[30d:1s]) > 1", 300, False),
        ("max_over_time(max_over_time(vector(1)[1d:1ms])[1d:1ms]) > x", 300, False),
    ],
)
def test_the_cost_follows_ranges_and_subqueries(rule, step, affordable):
    assert Expression(rule).is_affordable(2 * HOUR, step) is affordable
