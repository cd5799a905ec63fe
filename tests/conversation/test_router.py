import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import router as benchmark
from opsagent.conversation.router import PreviousTurn, by_rules
from opsagent.domain.answer import Role


def steps(question, **before):
    route = by_rules(question, PreviousTurn(**before))
    return [(step.role.value, step.question, step.waits) for step in route.steps]


@pytest.mark.parametrize("path", sorted(benchmark.QUESTIONS.glob("*.jsonl")), ids=lambda p: p.stem)
def test_nine_in_ten_of_each_file_are_routed_right(path):
    wrong = benchmark.mistakes(path)
    assert len(wrong) <= len(benchmark.cases(path)) / 10, "\n".join(wrong)


def test_service_and_time_are_carried_into_the_part_that_lacks_them():
    assert steps("what was checkout's p99 yesterday and why was it slow?") == [
        ("query", "what was checkout's p99 yesterday", False),
        ("investigator", "why was checkout slow yesterday?", False),
    ]
    assert steps("昨天订单服务为什么慢，错误率是多少？")[1][1] == "订单服务 错误率是多少 昨天？"


def test_a_part_keeps_its_own_service_and_time():
    question = "why was cart slow yesterday, and what is the error rate of payment now?"
    assert steps(question)[1] == ("query", "what is the error rate of payment now?", False)


def test_a_part_waits_only_where_it_needs_the_finding():
    assert steps("find out why checkout is slow and show the runbook for it")[1] == (
        "knowledge",
        "show the runbook for it",
        True,
    )
    assert not steps("why is checkout slow and what is the runbook for disk full")[1][2]


def test_parts_for_one_role_are_one_step():
    query, investigator = steps("show cart's p99, why is it slow, and how many errors has it?")
    assert (query[0], investigator[0]) == ("query", "investigator")
    assert "p99" in query[1]
    assert "how many errors" in query[1]


def test_an_ellipsis_follows_up_and_a_whole_question_does_not():
    before = PreviousTurn(role=Role.QUERY)
    assert by_rules("那支付服务呢？", before).steps[0].follows_up
    assert not by_rules("what is the p99 of cart?", before).steps[0].follows_up


def test_a_complaint_is_vague_only_with_no_service_to_go_by():
    assert steps("it's slow")[0][0] == "reception"
    assert steps("it's slow", has_service=True)[0][0] == "investigator"


WORDS = 'why and , ? p99 runbook it 呢 服务 yesterday " useless use human İ ß \n 22:00 then'


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(WORDS.split(" ")) | st.text(max_size=4), max_size=12).map(" ".join),
    st.sampled_from([None, *Role]),
    st.booleans(),
)
def test_any_text_gets_a_step_and_no_role_twice(text, previous, unhappy):
    roles = [role for role, *_ in steps(text, role=previous, unhappy=unhappy)]
    assert 0 < len(roles) == len(set(roles))
