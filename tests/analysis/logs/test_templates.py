import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.analysis.logs.events import LogEvent, read_events
from opsagent.analysis.logs.levels import Level
from opsagent.analysis.logs.templates import WILDCARD, constant_fragments, mine_templates
from opsagent.domain.logs import LogLine
from opsagent.util.text import MASK

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def event(message, time=0.0, service="shop", level=Level.ERROR, exception=None, cause=""):
    return LogEvent(time, service, level, message, exception, cause, f"ERROR {message}")


def texts(*messages):
    return sorted(template.text for template in mine_templates(map(event, messages)))


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ("HikariPool-1 - timed out after 30000ms.", "HikariPool-<*> - timed out after <*>."),
        ("took 1.5s, 12µs or 1m30s (93%)", "took <*> or <*> (<*>)"),
        ("order 123e4567-e89b-12d3-a456-426614174000 lost", "order <*> lost"),
        ("trace a3f9c2d17b at 0x7ffe12 for ORD-991", "trace <*> at <*> for ORD-<*>"),
        ("dial 10.0.0.7:5432 and fe80::1ff:fe23", "dial <*> and <*>"),
        ("due 2025-03-01T10:00:00.123Z, not Sat Mar 01 10:00:00", "due <*>, not <*>"),
        ("pod cart-7d9f8b6c5d-xkzpq evicted", "pod cart-<*> evicted"),
        ("ids [1, 2, 3] offset=-4", "ids [<*>] offset=<*>"),
        (f"mail to {MASK} bounced", "mail to <*> bounced"),
        ("s3 utf8 sha256 OAuth2Client /v1/x", "s3 utf8 sha256 OAuth2Client /v1/x"),
        ("GET /orders/17 503 12ms", "GET /orders/<*> 503 <*>"),
        ("GET /orders/17 200 503ms", "GET /orders/<*>"),
        ('"GET / HTTP/1.1" 404 512', '"GET / HTTP/<*>" 404 <*>'),
        ("status=500 rows=500", "status=500 rows=<*>"),
        ("upstream returned 502", "upstream returned 502"),
        ("query returned 502 rows", "query returned <*> rows"),
        ("saw 429 Too Many Requests", "saw 429 Too Many Requests"),
        ("订单12345支付超时，耗时3000ms", "订单<*>支付超时，耗时<*>"),
    ],
)
def test_variables(message, text):
    assert texts(message) == [text]


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        (["login failed for alice", "login failed for bob"], "login failed for <*>"),
        (["user alice is locked", "user u1234 is locked"], "user <*> is locked"),
        (["no seat [city: paris]", "no seat [city: rome]"], "no seat [city: <*>]"),
        (["no shelf 'red' here", "no shelf 'blue' here"], "no shelf '<*>' here"),
        (
            ["no train from paris to rome", "no train from bern to oslo"],
            "no train from <*> to <*>",
        ),
        ([f"{name} left the room" for name in ("ann", "bob", "cy", "di")], "<*> left the room"),
        (["lost node7 again", "lost node12 again"], "lost <*> again"),
        (["用户 张三 登录失败", "用户 李四 登录失败"], "用户 <*> 登录失败"),
        ([f"用户{name}登录失败" for name in ("张三", "李四", "王小五")], "用户<*>登录失败"),
    ],
)
def test_names_merge(messages, text):
    assert texts(*messages) == [text]


@pytest.mark.parametrize(
    "messages",
    [
        ["Connection refused", "Connection reset"],
        [f"call to the bank: Connection {how}" for how in ("refused", "reset", "closed", "lost")],
        [f"Failed to {verb} the order" for verb in ("save", "load", "price", "ship")],
        [f"job ended with {name}Exception" for name in ("IO", "SQL", "Parse", "State")],
        [f"call ended with status {code}" for code in (404, 500, 502, 503)],
        ["cannot connect to redis", "cannot connect to postgres"],
        ["no answer for cart-service", "no answer for bank-service"],
        ["order dropped reason=fraud", "order dropped reason=stock"],
        ["red fox", "blue hen", "green owl", "grey cat"],
        ["数据库连接超时", "数据库连接被拒绝"],
        ["用户余额不足", "用户权限不足"],
    ],
)
def test_different_errors_stay_apart(messages):
    assert texts(*messages) == sorted(messages)


@pytest.mark.parametrize(
    "other",
    [{"service": "bank"}, {"level": Level.WARNING}, {"exception": "X"}, {"cause": "X: refused"}],
)
def test_one_message_from_different_origins_stays_apart(other):
    assert len(mine_templates([event("save failed"), event("save failed", **other)])) == 2


def test_the_most_frequent_comes_first_with_its_events_by_time():
    first, second = mine_templates(
        [event("rare"), event("took 2ms", time=9), event("took 1ms", time=3)]
    )
    assert (first.text, first.level, second.text) == ("took <*>", Level.ERROR, "rare")
    assert [member.time for member in first.events] == [3, 9]


def test_long_text_is_cut():
    (text,) = texts("payload " * 500)
    assert len(text) == 200
    assert text.endswith("…")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["ERROR Pool-1 - Connection is not available, waited 30ms"],
            ("- Connection is not available, waited", "Pool-"),
        ),
        (
            ["ERROR first 1 second 2 the third 3 and a fourth"],
            ("and a fourth", "the third", "second"),
        ),
        ([f"ERROR mail to {MASK} bounced"], ("bounced", "mail to")),
        (['{"level":"error","msg":"cannot save","error":"no route"}'], ("cannot save", "no route")),
        (['{"level":"error","msg":"\\u8ba2\\u5355\\u8d85\\u65f6"}'], ()),
        (["ERROR slow  query", "ERROR slow query"], ("query", "slow")),
        (["ERROR 12 ms"], ()),
    ],
)
def test_literals(lines, expected):
    (template,) = mine_templates(read_events(LogLine(0, "shop", line) for line in lines))
    assert constant_fragments(template) == expected


@pytest.mark.parametrize("target", ["/orders/1/items/2/prices/3/history", "/x?" + "a=b&" * 200])
@pytest.mark.parametrize(
    "layout",
    [
        '10.0.0.7 - - [01/Mar/2025:10:00:00 +0000] "GET {} HTTP/1.1" {} 157 "-" "{}"',
        '[2025-03-01T10:00:00.310Z] "GET {} HTTP/2" {} UF 0 91 2 - "-" "{}"',
    ],
)
def test_failed_requests_are_told_apart_by_status_and_not_by_client(layout, target):
    lines = [
        LogLine(0, "edge", layout.format(target, status, agent))
        for status in (502, 503)
        for agent in ("curl/8.5", "Mozilla/5.0 (X11; Linux)")
    ]
    for template, status in zip(
        mine_templates(read_events(lines)), ('" 502', '" 503'), strict=True
    ):
        assert template.level is Level.ERROR
        assert status in template.text
        assert status in constant_fragments(template)[0]


WORDS = ["user", "alice", "bob", "cy", "di", "refused", "=", "17", "503", "status", MASK, "超时"]
messages = st.lists(st.sampled_from(WORDS), max_size=5).map(" ".join) | st.text(max_size=20)
events = st.lists(st.builds(event, messages, st.sampled_from([0.0, 1.0])), max_size=25)


@quick
@given(events, st.randoms(use_true_random=False))
def test_mining_keeps_every_event_and_ignores_order(logged, random):
    templates = mine_templates(logged)
    assert sum(len(template.events) for template in templates) == len(logged)
    assert mine_templates(random.sample(logged, len(logged))) == templates


@quick
@given(events)
def test_literals_occur_in_every_line(logged):
    for template in mine_templates(logged):
        for literal in constant_fragments(template):
            assert len(literal) >= 4
            assert WILDCARD not in literal
            assert MASK not in literal
            assert all(literal in member.line for member in template.events)
