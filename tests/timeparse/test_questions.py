from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from opsagent.errors import UsageError
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, asked_time, without_times
from opsagent.util.units import Span

BERLIN = ZoneInfo("Europe/Berlin")


def at(wall):
    return datetime.fromisoformat(f"2024-{wall}+01:00").timestamp()


def ask(question, now="12-25 11:19", zone=BERLIN):  # a Wednesday
    return asked_time(question, TimeFlags(), at(now), zone)


MOMENTS = {
    "12-24 22:00": [
        "why was order-service slow last night at 22:00?",
        "last night at 10",
        "around 10 last night",
        "10ish last night",
        "the outage was at 10 last night",
        "at ten pm",
        "at 22h",
        "yesterday checkout was slow at 10 p.m.",
        "slow at 10pm.Why?",
        "tues 10pm",
        "Dec 24th at 10 PM",
        "24 December 2024, 22:00",
        "2024-12-24 22:00",
        "2024-12-24T21:00:00Z ERROR timeout",
        "2024-12-24T23:00:00.000+02:00",
        "2024-12-24 16:00:00-05:00",
        "2024-12-24 22:00:00 +0100 CET",
        "20241224T210000Z",
        "Tue, 24 Dec 2024 21:00:00 GMT",
        "Tue Dec 24 21:00:00 UTC 2024",
        "[24/Dec/2024:21:00:00 +0000]",
        "at 1735074000",
        "around 1735074000000",
        "ts=1735074000",
        "21:00 UTC",
        "2100Z",
        "at 21:00 checkout was slow (UTC)",
        "05:00 UTC+8",
        "23:00 +02:00",
        "06:00 Asia/Tokyo",
        "4pm EST",
        "1pm PT",
        "9pm Lisbon time",
        "at 22:00 response time rose",
        "at 22:00 in us-west",
        "２２：００",
        "昨晚 22 点订单服务为什么变慢了？",
        "昨晚订单服务22点变慢",
        "错误出现在昨晚10点",
        "昨晚10点 3个节点挂了",
        "昨晚10点一直报错",
        "周二晚上十点",
        "24号晚上10点左右",
        "2024年12月24日22时00分",
        "北京时间今天凌晨5点",
        "昨晚10點",
    ],
    "12-24 22:30": ["昨晚十点半", "last night at 10:30", "half past ten last night", "10.30pm"],
    "12-24 22:45": ["at quarter to 11 last night", "昨晚十点三刻"],
    "12-24 15:00": ["around 3pm", "yesterday ~3pm", "pod 2 - 3pm", "昨天下午3点"],
    "12-24 13:00": ["昨天中午1点", "下午一点"],
    "12-24 12:00": ["at noon", "12pm"],
    "12-24 11:19": ["this time yesterday", "昨天这个时候", "24 hours ago"],
    "12-23 22:00": ["2 days ago at 22:00", "the day before yesterday at 10pm", "前天晚上10点"],
    "12-18 23:00": ["wednesday at 23:00", "上周三23点"],
    "12-25 00:00": ["at midnight", "12am", "midnight last night", "today at midnight", "昨晚12点"],
    "12-25 02:00": ["last night at 2am", "last night at 2", "2 in the morning", "昨晚凌晨2点"],
    "12-25 03:00": ["今天凌晨3点", "around 3ish", "paged at 0300", "3am 500s"],
    "12-25 09:00": ["scaled from 2 to 10 at 09:00", "port 8080 at 9", "now what happened at 9am"],
    "12-25 09:49": ["1h30m ago", "an hour and a half ago", "1.5 hours ago", "一个半小时前"],
    "12-25 10:19": ["an hour before now", "60 minutes prior to now"],
    "12-25 08:49": ["2 and a half hours ago", "two-and-a-half hours ago", "两个半小时前"],
    "12-25 10:04": ["an hour and a quarter ago", "1 and a quarter hours ago"],
}


@pytest.mark.parametrize(
    ("question", "moment"), [(text, moment) for moment, texts in MOMENTS.items() for text in texts]
)
def test_a_moment_gives_15_minutes_before_to_30_after(question, moment):
    assert ask(question) == AskedTime(Span(at(moment) - 900, at(moment) + 1800), at(moment))


@pytest.mark.parametrize("question", ["20 minutes ago", "~20m ago", "twenty mins ago", "20分钟前"])
def test_a_recent_moment_is_cut_at_now(question):
    assert ask(question) == AskedTime(Span(at("12-25 10:44"), at("12-25 11:19")), at("12-25 10:59"))


def test_a_moment_reaches_as_far_as_it_is_said_to_last():
    assert ask("down at 22:00 for 2 hours").window == Span(at("12-24 21:45"), at("12-25 00:00"))


RANGES = {
    ("12-24 15:00", "12-25 11:19"): [
        "checkout 500s since 3pm",
        "下午3点以来",
        "yesterday from 3pm",
    ],
    ("12-25 09:00", "12-25 11:19"): [
        "since about 9",
        "9am until now",
        "it was fine until 9:00",
        "since the deploy at 09:00",
        "between 09:00 and 12:00",
        "从9点开始",
        "9点到现在",
        "9点之前都正常",
    ],
    ("12-25 09:19", "12-25 11:19"): [
        "past 2 hours",
        "last 2h",
        "checkout has been down for 2 hours",
        "since 2 hours ago",
        "过去2小时",
        "两个小时内",
    ],
    ("12-25 11:04", "12-25 11:19"): [
        "checkout has been timing out for the last couple of minutes",
        "errors in the past few mins",
    ],
    ("12-25 10:19", "12-25 11:19"): ["last hour", "top 5 errors in the past hr"],
    ("12-25 09:49", "12-25 11:19"): [
        "in the last hour and a half",
        "past hour and 30 minutes",
        "last 1 1/2 hours",
        "last 1½ hours",
        "the last 1 and a half hours",
        "in the hour and a half before now",
        "for 90 minutes before now",
        "最近一个半小时",
        "一个半小时内",
    ],
    ("12-25 10:49", "12-25 11:19"): ["最近半小时", "in the past half hour"],
    ("12-25 10:49", "12-25 10:59"): ["20-30 minutes ago"],
    ("12-25 00:00", "12-25 11:19"): ["today", "this morning", "since midnight", "今天有一点慢"],
    ("12-25 08:00", "12-25 09:00"): ["was checkout healthy before 9am?", "07:00 UTC - 08:00 UTC"],
    ("12-24 15:00", "12-24 16:30"): ["yesterday between 14:00 and 15:30 UTC"],
    ("12-24 14:00", "12-24 15:30"): ["昨天下午2点到3点半", "2024-12-24 14:00-15:30"],
    ("12-24 14:00", "12-24 15:00"): [
        "2-3pm",
        "2pm-3",
        "started at 14:00 and ended at 15:00",
        "2024-12-24T13:00Z/2024-12-24T14:00Z",
        "下午2点到3点之间",
    ],
    ("12-24 11:00", "12-24 13:00"): ["11-1pm yesterday", "昨天上午11点到1点"],
    ("12-24 22:00", "12-24 22:30"): ["22:00-22:30", "22:00 – 22:30", "10:00 to 10:30 last night"],
    ("12-24 23:00", "12-25 01:00"): [
        "from 11pm to 1am",
        "11pm to 1am yesterday",
        "11pm to 1am today",
        "from 11 to 1 last night",
        "昨晚11点到1点",
        "昨天23点到今天1点",
    ],
    ("12-24 18:00", "12-25 06:00"): ["last night", "overnight", "last night 10 pods died", "昨晚"],
    ("12-24 00:00", "12-25 00:00"): [
        "yesterday",
        "on Tuesday",
        "Dec 24",
        "12月24日",
        "2024-12-24",
        "replicas went from 2 to 10 yesterday",
        "cpu at 80 yesterday",
    ],
    ("12-23 00:00", "12-24 00:00"): ["2 days ago", "on the 23rd", "前天"],
    ("12-23 00:00", "12-25 00:00"): ["Dec 23-24", "mon to tue", "12月23日到24日"],
    ("12-20 18:00", "12-21 06:00"): ["fri night"],
    ("12-18 00:00", "12-19 00:00"): ["last Wednesday"],
    ("02-29 00:00", "03-01 00:00"): ["Feb 29"],
}


@pytest.mark.parametrize(
    ("question", "ends"), [(text, ends) for ends, texts in RANGES.items() for text in texts]
)
def test_ranges(question, ends):
    assert ask(question) == AskedTime(Span(*map(at, ends)), None)


@pytest.mark.parametrize(
    ("question", "now", "moment"),
    [
        ("last night at 22:00", "12-25 00:30", "12-24 22:00"),
        ("last night at 22:00", "12-25 23:30", "12-24 22:00"),
        ("tonight at 11", "12-25 00:30", "12-24 23:00"),
        ("at 23:50", "12-25 00:05", "12-24 23:50"),
        ("at 3", "12-25 16:00", "12-25 15:00"),
        ("at 3:30", "12-25 16:00", "12-25 15:30"),
        ("at 03:30", "12-25 16:00", "12-25 03:30"),
        ("at 10:30", "12-25 23:00", "12-25 10:30"),
        ("yesterday at 10", "12-25 23:00", "12-24 10:00"),
    ],
)
def test_the_time_of_asking_decides(question, now, moment):
    assert ask(question, now).focus == at(moment)


def test_a_date_without_a_year_is_the_latest_that_is_past():
    assert ask("Dec 31 at 23:00", "01-02 09:00").focus == at("01-01 00:00") - 3600


def test_an_ambiguous_abbreviation_is_read_where_it_is_the_users_own():
    assert ask("3pm CST", zone=ZoneInfo("Asia/Shanghai")).focus == at("12-25 08:00")
    assert ask("3pm CST", zone=ZoneInfo("America/Chicago")).focus == at("12-24 22:00")


NOT_TIMES = """
    500s | the last 500s | 5xx | p99 | api-2 | v1.2.3 | 10.0.0.1:22 | db:5432 | at 500 rps | at 99%
    timeouts after 30s | took 2 minutes | requests hang for 30s | the last 10 requests
    order 1234567890 | order 1735074000 | may be slow | replica 2 may be slow | sat at 100%
    since the last deploy | since 2 pods restarted | pool stuck at 10 | at 3 replicas
    queue at 2000 | upgraded from 14 to 15 | 3/5 pods ready | 50:50 split | 1:10 ratio | 24/7
    nightly-job | today-feed | cron-midnight | /api/today | backup-2024-12-24 | release 2024.12.24
    Foo.java:12:34 | fe80::10:20 | 00:11:22:33:44:55 | the 99th percentile | at one point
    the morning batch | slower than yesterday | I am seeing errors | now | right now | currently
    现在 | 有点慢 | 慢一点 | 一点都不慢 | 节点3 | 3号节点 | 延迟3点5秒 | 5秒内超时 | 三点建议
    最近10次请求 | 比昨天慢 | 当前天气服务 | 负载到3时报警
"""


def cases(table):
    return [case.strip() for line in table.strip().splitlines() for case in line.split("|")]


@pytest.mark.parametrize("question", [*cases(NOT_TIMES), "", " "])
def test_not_times(question):
    assert ask(question) is None


REFUSED = """
    at 25:99 | at 22:00:99 | Feb 30 | 12/11 | 24.12.2024 | 2024-13-45 | 2024-12-24T25:00
    0000-01-01 | 9999-12-31T23:59:59Z | 99999999999999 days ago | last 0 minutes
    a few hours ago | over the weekend | last week | last couple hours | last shift
    last hour and a bit | last hour and half | past week and a half | several hours before now
    tomorrow | tonight | today at 23:00 | next Monday | 2030-01-01T00:00Z | at 2000000000
    15:00 to 14:00 | at 14:00 and 15:00 | this morning at 3pm | yesterday at 3
    3pm IST | 3pm CST | at 22:00 UTC+25 | at 22:00 Europe/Berln
    前几天 | 两三个小时前 | 十几分钟前 | 周末 | 明天 | 25点 | 2月30日
"""


@pytest.mark.parametrize("words", cases(REFUSED))
def test_an_unreadable_time_is_quoted_and_the_flags_are_named(words):
    with pytest.raises(UsageError) as refusal:
        ask(f"checkout failed {words}?")
    assert f'"{words}"' in refusal.value.problem
    assert "--at, --since or --start/--end" in refusal.value.fix


@pytest.mark.parametrize(
    "question",
    [
        "slow at 3pm and down at 5pm",
        "it broke a few minutes before 22:00",
        "it broke 2 hours after lunch yesterday",
        "api-22点变慢",
    ],
)
def test_it_does_not_guess(question):
    with pytest.raises(UsageError):
        ask(question)


@pytest.mark.parametrize(
    ("question", "left"),
    [
        ("why was order-service slow last night at 22:00?", "why was order-service slow ?"),
        ("checkout 500s since 3pm UTC", "checkout 500s"),
        ("昨晚 ２２ 点订单服务为什么变慢了？", "订单服务为什么变慢了？"),
        ("today-feed failed at 25:99 and a few hours ago", "today-feed failed"),
        ("api-2 at 500 rps", "api-2 at 500 rps"),
    ],
)
def test_without_times(question, left):
    assert without_times(question).split() == left.split()
