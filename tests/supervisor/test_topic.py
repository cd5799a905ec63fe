import pytest

from opsagent.conversation.router import PreviousTurn, by_rules
from opsagent.domain.answer import Role
from opsagent.supervisor.topic import is_operational


@pytest.mark.parametrize(
    ("question", "names_a_service", "expected"),
    [
        ("what happened last night?", False, True),
        ("is everything ok", False, True),
        ("customers can’t pay", False, True),
        ("502s", False, True),
        ("why is HighLatency firing?", False, True),
        ("why did HighLatency fire?", False, True),
        ("HighLatency fired, why?", False, True),
        ("昨晚出了什么问题", False, True),
        ("checkout?", True, True),
        ("why is the weather service down", True, True),
        ("why is the sky blue?", False, False),
        ("who was fired from the team?", False, False),
        ("tell me about forest fires", False, False),
        ("a recipe for a slow cooker", False, False),
        ("write a poem about orders", True, False),
        ("今天天气怎么样", False, False),
    ],
)
def test_what_is_about_operations(question, names_a_service, expected):
    assert is_operational(question, names_a_service) is expected


COMPLAINTS = """
    emails aren't going out | Emails aren’t going out | why arent invoices being generated
    password reset mails never arrive | push notifications stopped coming | nobody can log in
    coupons don't apply | the pay button does nothing | images won't render | sms not sent
    customers got charged twice | users are seeing a blank page | people keep getting logged out
    webhooks haven't been delivered | the nightly export didn't run | prices are stale
    no signups since noon | uploads take forever | I'm not getting the confirmation mail
    why don't the thumbnails show | the recipe page isn't loading | cookies aren't being set
    emails bouncing | refunds no longer go through | basket comes back empty | can't log in
    hotel bookings aren't going through | messages aren't being consumed | nothing is syncing
    the map shows nothing | confirmation mails have stopped | why can't people book
    which emails aren't going out
    邮件发不出去 | 用户收不到验证码 | 页面白屏 | 优惠券没生效 | 登录不了
"""
OTHER_TOPICS = """
    write a poem about emails not going out | my bread isn't rising | why don't penguins fly?
    why isn't Pluto a planet? | I don't like Mondays | who didn't win the world cup
    a recipe that doesn't need eggs | tell me a joke | I don't know | my cat isn't eating
    what is the tallest mountain | why can't pigs look at the sky | I'm not kidding
    which countries are not using the euro | write a limerick about broken servers
    写一首关于邮件发不出去的诗 | 红烧肉怎么做
"""


def cases(table):
    return [case.strip() for line in table.strip().splitlines() for case in line.split("|")]


def roles(question):
    return [step.role for step in by_rules(question, PreviousTurn()).steps]


@pytest.mark.parametrize("question", cases(COMPLAINTS))
def test_a_complaint_that_something_does_not_work_is_investigated(question):
    assert is_operational(question, names_a_service=False)
    assert roles(question) == [Role.INVESTIGATOR]


@pytest.mark.parametrize("question", cases(OTHER_TOPICS))
def test_not_every_negation_is_a_complaint(question):
    assert not is_operational(question, names_a_service=False)


@pytest.mark.parametrize(
    "question",
    [
        "Customers get no confirmation mail",
        "Signups fell to zero",
        "Webhooks are behind",
        "Why are orders so low?",
        "Our payouts halted",
        "the cron job skipped a run",
    ],
)
def test_less_or_later_than_usual_is_about_operations(question):
    assert is_operational(question, names_a_service=False)
