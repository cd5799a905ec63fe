"""Conversations on the demo shop, through the real router. It is 09:00 on 11 March."""

import io
import socket
from datetime import UTC, datetime

import pytest

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.answer import Outcome
from opsagent.errors import UsageError
from opsagent.render.answer import answer_text
from tests.support.talking import talk


def last(*questions, **choices):
    chat = talk(tz="UTC", **choices)
    return [chat.ask(question) for question in questions][-1].parts[-1]


def window(part):
    span = part.report.scope if part.report else part.measurements[0]
    return " - ".join(f"{datetime.fromtimestamp(t, UTC):%d %H:%M}" for t in (span.start, span.end))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("p99 of order 3 days ago", "what about 23:00?", "08 22:55 - 08 23:00"),
        ("p99 of order 3 days ago", "那凌晨2点呢", "08 01:55 - 08 02:00"),
        ("p99 of order on Sunday night", "and at 2am?", "09 01:55 - 09 02:00"),
        ("p99 of order on Sunday at 2am", "and from 3 to 4pm?", "08 15:00 - 08 16:00"),
        ("p99 of order 3 days ago", "what about 23:00 yesterday?", "10 22:55 - 10 23:00"),
        ("p99 of order now", "what about 23:00?", "10 22:55 - 10 23:00"),
        ("p99 of order last night", "and the night before?", "09 18:00 - 10 06:00"),
        ("p99 of order last night", "and the day before yesterday?", "09 00:00 - 10 00:00"),
        ("why was order slow on Sunday night?", "what about 23:00?", "08 22:45 - 08 23:30"),
        ("why was order slow last night?", "and the night before?", "09 18:00 - 10 06:00"),
        ("why was order slow last night?", "what was the p99?", "10 22:03 - 10 22:42"),
        ("p99 of order 3 days ago", "why was it slow at 23:00?", "08 22:45 - 08 23:30"),
        ("p99 of order before the release", "from 7:00 to 8:00", "11 07:00 - 11 08:00"),
    ],
)
def test_a_follow_up_reads_its_time_from_the_last_window(first, second, expected):
    assert window(last(first, second)) == expected


def test_the_flags_of_ask_override_the_window_that_was_talked_about():
    (chat := talk(tz="UTC")).ask("p99 of order 3 days ago")
    flagged = talk(since="2h", tz="UTC")
    flagged.memory_store = chat.memory_store
    assert window(flagged.ask("why was it slow then?").parts[-1]) == "11 07:00 - 11 09:00"


def test_every_role_knows_the_chinese_nouns():
    chat = talk()
    assert chat.ask("用户反馈订单服务为什么慢").parts[-1].report.scope.services == (
        "order-service",
    )
    assert chat.ask("支付服务呢").parts[-1].report.scope.services == ("payment-service",)
    chat.ask("默认服务改成库存服务")
    assert chat.focus().defaults.services == ("inventory-service",)


def test_an_alias_goes_before_a_noun():
    assert ServiceNames(["order", "oms"], {"订单服务": "oms"}).named_in("订单慢") == ["oms"]


@pytest.mark.parametrize(
    "question",
    ["p99 of order in staging", "测试环境订单服务的 p99", "order's p99 before the release"],
)
def test_no_number_is_given_for_another_place_or_time(question):
    part = last(question)
    assert part.outcome is not Outcome.ANSWERED
    assert not part.measurements


@pytest.mark.parametrize(
    ("question", "rows"), [("p99 of all services", 8), ("is the error rate of order above 1%?", 1)]
)
def test_the_answer_has_the_rows_that_were_asked_for(question, rows):
    assert len(last(question).measurements[0].figures) == rows


def test_a_comparison_does_not_offer_the_window_that_it_gave():
    text = last("order p99 yesterday vs today").text
    assert "one window" in text
    assert "yesterday" not in text


@pytest.mark.parametrize("question", ["p99 of order", "why is order slow?"])
def test_having_no_source_is_wrong_usage(question):
    with pytest.raises(UsageError, match="no source"):
        talk(demo=False).ask(question)


def test_having_no_source_does_not_cost_the_other_answer():
    answer = talk(demo=False).ask("what is the runbook for pools, and what is the error rate now?")
    assert [part.outcome for part in answer.parts] == [Outcome.NOT_COVERED, Outcome.FAILED]


def test_a_dead_source_is_not_an_empty_list_of_services():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        part = last("which services are there?", demo=False, prometheus=url)
    assert part.outcome is Outcome.FAILED
    assert "Cannot reach Prometheus" in part.text


@pytest.mark.parametrize(("columns", "beside"), [(60, False), (150, True)])
def test_a_query_is_never_folded(monkeypatch, columns, beside):
    monkeypatch.setenv("COLUMNS", str(columns))
    answer = talk().ask("what is the runbook for pool exhaustion, and what is the error rate now?")
    text = answer_text(answer, False, io.StringIO())
    assert answer.parts[1].measurements[0].figures[0].query in text
    assert ("error rate" in text.splitlines()[0]) == beside
