import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.analysis.logs.events import LogEvent, read_events
from opsagent.analysis.logs.levels import Level
from opsagent.analysis.logs.templates import WILDCARD, constant_fragments, mine_templates
from opsagent.diagnosis.calls import targets_in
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
        ("moved by -3 and +4.5 to shard_-77", "moved by <*> and <*> to shard_<*>"),
        ("refused by pg01:5432", "refused by pg01:<*>"),
        ("refused by ledger:5432", "refused by ledger:<*>"),
        ("no answer from https://pay.example.com/v1", "no answer from https://pay.example.com/v1"),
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
        [f"node went from {a} to {b}" for a, b in (("NEW", "READY"), ("READY", "DEGRADED"))],
        [f"job gave x={how}" for how in ("not_found", "timed_out")],
        [f'charge ended with "{why}"' for why in ("card stolen", "wrong pin")],
        [f"sent to /login?why={why}" for why in ("denied", "expired", "locked", "timeout")],
        [f"no answer at /{name}service/list" for name in ("cart", "bank", "mail", "user")],
        ["数据库连接超时", "数据库连接被拒绝"],
        ["用户余额不足", "用户权限不足"],
    ],
)
def test_different_errors_stay_apart(messages):
    assert texts(*messages) == sorted(messages)


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        (["balance is -5 now", "balance is 7 now"], "balance is <*> now"),
        (["sent 90 bytes in <1 sec", "sent 2048 bytes (2 KB) in 00:03"], "sent <*> in <*>"),
        (["read /srv/a.txt", "read /srv/old/b"], "read /srv/<*>"),
        ([r"wrote C:\a\b.txt", r"wrote D:\c.txt"], "wrote <*>"),
        (["ran task_1_map_2", "ran task_1_sort_3"], "ran task_<*>_<*>"),
        (["got http://a.io", "got https://b.io/x?y=z", "got http://c.io:81/y"], "got <*>"),
        (
            [f"trip visits [{to}]" for to in ("rome", "bern, oslo", "a, b, c", "")],
            "trip visits [<*>]",
        ),
        (["drained rack1 rack2 rack3", "drained rack4"], "drained <*>"),
        (["user 'Ann Lee' left", "user 'bob' left"], "user '<*>' left"),
        (["saved tag= size=1", "saved tag=blue size=2"], "saved tag=<*> size=<*>"),
        ([f"user {name} left" for name in ("user", "postgres", "ann")], "user <*> left"),
    ],
)
def test_values_of_any_length_merge(messages, text):
    (template,) = mine_templates(event(message, level=Level.INFO) for message in messages)
    assert template.text == text


NAMES = ["ledger", "cart", "auth", "mail", "geo", "tax", "stock", "cache", "search", "open", "cdn"]
FAILED_CALLS = [
    "connection refused to {}:5432",
    "connection refused to {}",
    "could not resolve {}",
    "timeout calling {}",
    "got 503 from {}",
    "{} is unavailable",
    "request timed out upstream={}",
    "dial tcp {}.shop.svc.cluster.local:80: i/o timeout",
    'Get "https://{}.example.com/v1": context deadline exceeded',
    "Pool(host='{}', port=80): Read timed out.",
    "{}-db-1:5432 is unreachable",
    "{}01:5432 is unreachable",
]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("statement", FAILED_CALLS)
def test_each_of_a_few_dependencies_keeps_its_name(statement, count):
    templates = mine_templates(event(statement.format(name)) for name in NAMES[:count])
    assert len(templates) == count
    for template in templates:
        (target, *_) = targets_in(template.text, "", template.events[0].line)
        assert re.split(r"[.-]", target.host)[0] in template.text


@pytest.mark.parametrize(
    ("statement", "text"),
    [
        ("{}.west.example.com:443 tunnel dropped", "<*> tunnel dropped"),
        ("{}service.example.com tunnel dropped", "<*> tunnel dropped"),
        ("error: {}--a.example.org sent nothing", "error: <*> sent nothing"),
        ("timeout calling https://{0}.example.com/{0}/a", "timeout calling https://<*>/<*>"),
        ("connection refused to {}:5432", "connection refused to <*>"),
    ],
)
def test_a_statement_with_many_hosts_is_one_template(statement, text):
    assert texts(*map(statement.format, NAMES)) == [text]


def test_the_host_of_most_failures_is_not_hidden_among_many():
    lines = [f"refused by {name}:80" for name in NAMES + ["ledger"] * 20]
    assert texts(*lines) == ["refused by <*>", "refused by ledger:<*>"]


def test_a_named_address_joins_the_numeric_ones_unless_a_call_failed():
    peers = ["10.0.0.1", "10.0.0.2", "pc.example.com"]
    assert texts(*(f"wrong password from {peer}" for peer in peers)) == ["wrong password from <*>"]
    assert len(texts(*(f"no route to {peer}" for peer in peers))) == 2


@quick
@given(st.lists(st.tuples(st.sampled_from(NAMES), st.integers(0, 5)), min_size=1, max_size=60))
def test_outcomes_never_merge_however_many_hosts_there_are(calls):
    outcomes = ["refused", "timed out", "status 500", "status 200", "IOError", "KeyError"]
    logged = [event(f"call to {host}.io:80 {outcomes[how]}", time=how) for host, how in calls]
    for template in mine_templates(logged):
        assert len({member.time for member in template.events}) == 1


@pytest.mark.parametrize("frame", ['File "/srv/{}.py", line 7, in run', "panic at {}.go:12"])
def test_places_in_the_code_stay_apart(frame):
    assert len(texts(*map(frame.format, NAMES))) == len(NAMES)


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
WORDS += ["-4", "KB", "(", ")", "[a, b]", "'x y'", "/a/b", "a.io:80", "b.io", "http://c.io", "n_1"]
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


@quick
@given(
    st.lists(st.tuples(st.sampled_from(FAILED_CALLS[:3]), st.sampled_from(NAMES)), max_size=60),
    st.randoms(use_true_random=False),
)
def test_hosts_merge_alike_in_any_order(calls, random):
    logged = [event(statement.format(name)) for statement, name in calls]
    assert mine_templates(random.sample(logged, len(logged))) == mine_templates(logged)
