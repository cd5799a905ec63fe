import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.query_parse import QueryWords, split_literals

NAMES = ServiceNames(["order", "order-history", "memory-cache", "log-service", "payment"], {})


@pytest.mark.parametrize(
    ("text", "quantities", "more"),
    [
        ("p50/p95/mean latency", ["latency"], {"statistics": ["p50", "p95", "mean"]}),
        ("p99 and mean", ["latency"], {"statistics": ["p99", "mean"]}),
        ("average p999", ["latency"], {"statistics": ["p99.9"]}),
        ("95th percentile of requests", ["latency"], {"statistics": ["p95"]}),
        ("errors in order", ["error rate"], {"services": ["order"]}),
        ("order history cpu", ["CPU"], {"services": ["order-history"]}),
        ("memory-cache's cpu", ["CPU"], {"services": ["memory-cache"]}),
        ("log service qps", ["traffic"], {"services": ["log-service"]}),
        ("how many logs", ["log lines"], {"services": []}),
        ("how many requests failed", ["failed requests"], {}),
        ("highest cpu", ["CPU"], {"overs": ["peak"], "top": None}),
        ("which service has the highest cpu", ["CPU"], {"overs": [], "top": 5}),
        ("the 3 fastest services", ["latency"], {"top": 3, "ascending": True}),
        ("show me the errors", ["error lines"], {"shown": 5}),
        ("how many requests per minute", ["traffic"], {}),
        ("peak and average cpu", ["CPU"], {"overs": ["peak", "whole"]}),
        ("last 20 warnings", ["warning and error lines"], {"shown": 20}),
        ("支付服务的平均响应时间", ["latency"], {"statistics": ["mean"], "services": ["payment"]}),
        ("订单服务的内存峰值是多少", ["memory"], {"overs": ["peak"], "services": ["order"]}),
        ("订单重启了几次", ["restarts"], {}),
        ("ｐ９９", ["latency"], {"statistics": ["p99"]}),
        ("库存服务的错误率", ["error rate"], {"services": [], "unread": ["库存"]}),
    ],
)
def test_words_are_read(text, quantities, more):
    words = QueryWords(text).read(NAMES)
    expected = {"quantities": quantities, "unread": [], "narrower": ""} | more
    assert {name: getattr(words, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("question", "literals"),
    [
        ("what's in order's logs with 'Lock Wait'?", ("Lock Wait",)),
        ("how many logs mention OutOfMemoryError today", ("OutOfMemoryError",)),
        ("有多少包含连接超时的日志", ("连接超时",)),
        ('p99 of "order"', ()),
    ],
)
def test_text_to_look_for_is_kept_as_typed(question, literals):
    assert split_literals(question)[1] == literals


PIECES = ["top", "last", "p", "99", "0", " ", '"', "errors", "order", "前", "条", "contain", "."]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_any_text_gives_a_sound_reading(question):
    text, literals = split_literals(question)
    words = QueryWords(text).read(NAMES, bool(literals))
    assert all(literal in question for literal in literals)
    assert {*words.services} <= {*NAMES.known}
    assert all(
        statistic == "mean" or 0 <= float(statistic[1:]) < 100 for statistic in words.statistics
    )
