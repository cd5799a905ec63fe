from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.conversation.last_report import ids_in
from opsagent.conversation.state import CurrentSubject, Focus, InMemoryStore, RoleReply
from opsagent.domain.answer import Part, Role
from tests.support.scripted_model import calling, refusing
from tests.support.talking import route_all_to_the_investigator, talk

LAST_NIGHT = "why was order-service slow last night?"
_REMEMBERED = {}


def at(day, hour):
    return datetime(2026, 3, day, hour, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def _routed(monkeypatch):
    route_all_to_the_investigator(monkeypatch)


def reported(**choices):
    """A conversation in which last night has been investigated."""
    if not _REMEMBERED:
        (first := talk(model="")).ask(LAST_NIGHT)
        _REMEMBERED.update(first.memory_store.texts)
    return replace(talk(**choices), memory_store=InMemoryStore(dict(_REMEMBERED)))


def test_an_investigation_gives_its_report_and_becomes_the_subject():
    chat = talk()
    answer = chat.ask(LAST_NIGHT)
    report = answer.parts[0].report
    assert report.summary in answer.answer
    assert set(report.suspects[0].evidence) <= {citation.id for citation in answer.citations}
    assert chat.focus().subject == CurrentSubject(
        services=("order-service",),
        start=at(10, 18),
        end=at(11, 6),
        kind="connection-pool",
        onset=report.suspects[0].onset,
        ended=report.suspects[0].ended,
    )


@pytest.mark.parametrize(
    ("english", "chinese", "expected"),
    [
        ("why do you think so?", "你为什么这么认为？", "Measured:\n- order-service:"),
        ("why?", "为什么？", "Inferred:"),
        ("what did you rule out?", "排除了什么？", "Memory pressure"),
        ("how sure are you?", "你有多大把握？", "order-service (connection-pool) is high"),
        ("what should I do?", "我该怎么办？", "Roll back order-service to 2.13.4"),
        ("show the timeline", "看一下时间线", "Tue 22:00 order-service: release 2.14.0"),
        ("was anything deployed?", "有没有发布？", "(the trigger)"),
        ("who was affected?", "影响了哪些服务？", "gateway: p99 latency"),
        ("could it be memory?", "会不会是内存？", "order-service: memory stayed"),
        ("and memory?", "那内存呢？", "order-service: memory stayed"),
        ("show e3", "看看E3", "E3 order-service:"),
    ],
)
def test_it_answers_from_the_report_with_no_query(english, chinese, expected):
    for question in (english, chinese):
        answer = reported().ask(question)
        assert expected in answer.answer, question
        assert answer.citations
        assert answer.usage.queries == 0


def test_evidence_is_shown_in_full_and_a_missing_id_is_named():
    chat = talk()
    facts = chat.ask(LAST_NIGHT).parts[0].report.evidence
    logged = next(fact for fact in facts if fact.pattern)
    answer = chat.ask(f"show {logged.id}, E4-E5 and E99")
    assert [citation.id for citation in answer.citations] == [logged.id, "E4", "E5"]
    for shown in (logged.statement, logged.query, logged.pattern.example[:40], "▇", "0/min before"):
        assert shown in answer.answer
    assert f"There is no E99: the report has E1–E{len(facts)}." in answer.answer
    assert chat.ask("E99").parts[0].outcome == "not_covered"


@given(st.text("eE0123-–, 到x", max_size=30))
def test_any_list_of_ids_is_short_and_well_formed(text):
    ids = ids_in(text)
    assert len(ids) == len(set(ids)) <= 20
    assert all(id_ == f"E{int(id_[1:])}" for id_ in ids)


@pytest.mark.parametrize("question", ["why do you think so?", "show E3", "what changed?", "怎么办"])
def test_with_no_report_it_says_so(question):
    answer = talk().ask(question)
    assert "no report" in answer.answer
    assert answer.usage.queries == 0


def test_a_first_question_that_names_trouble_is_investigated():
    assert talk().ask("why do you think gateway is slow?").parts[0].report


def test_what_the_report_lacks_is_not_covered():
    assert reported().ask("could it be the moon?").parts[0].outcome == "not_covered"


@pytest.mark.parametrize(
    "question",
    ["what changed this morning?", "payment-service is down, what should I do?", "is it ok now?"],
)
def test_another_time_or_trouble_is_investigated_anew(question):
    assert reported().ask(question).parts[0].report


@pytest.mark.parametrize("question", ["and the payment service?", "那payment呢？"])
def test_a_follow_up_keeps_the_night_even_days_later(question):
    report = reported(now="2026-03-14T09:00").ask(question).parts[0].report
    assert report.question == "why was payment-service slow last night?"
    assert report.scope.services == ("payment-service",)
    assert (report.scope.start, report.scope.end) == (at(10, 18), at(11, 6))


@pytest.mark.parametrize(
    ("question", "time"), [("what about {}?", "yesterday"), ("那{}呢？", "昨天")]
)
def test_a_follow_up_replaces_only_the_time(question, time):
    report = reported().ask(question.format(time)).parts[0].report
    assert report.question == f"why was order-service slow {time}?"
    assert (report.scope.start, report.scope.end) == (at(10, 0), at(11, 0))


def test_a_follow_up_on_the_present_moves_with_it():
    (first := talk()).ask("is gateway ok in the last hour?")
    later = replace(talk(now="2026-03-11T12:00"), memory_store=first.memory_store)
    assert later.ask("and payment?").parts[0].report.scope.start == at(11, 11)


def test_a_follow_up_on_an_unknown_service_asks_back():
    part = reported().ask("and paymnt-service?").parts[0]
    assert part.outcome == "asked_back"
    assert "The nearest names: payment-service" in part.text


def test_the_reply_to_a_question_back_completes_the_question_that_was_unclear():
    chat = reported()
    assert chat.ask("why will gateway fail tomorrow?").parts[0].outcome == "asked_back"
    assert chat.ask("and yesterday?").parts[0].report.scope.services == ("gateway",)


@pytest.mark.parametrize("question", ["why was it so high then?", "当时为什么那么高？", "why?"])
def test_it_and_then_mean_the_subject(question):
    chat, subject = (
        reported(),
        CurrentSubject(services=("gateway",), start=at(10, 21), end=at(10, 23)),
    )
    chat.memory_store.save({"focus": Focus(subject=subject).model_dump_json()})
    scope = chat.ask(question).parts[0].report.scope
    assert (scope.services, scope.start, scope.end) == (("gateway",), at(10, 21), at(10, 23))


def test_in_a_chat_the_time_flags_yield_to_a_question_with_its_own_time():
    chat = talk(since="2h", chat=True)
    assert chat.ask("is gateway ok?").parts[0].report.scope.start == at(11, 7)
    assert chat.ask("what about last night?").parts[0].report.scope.start == at(10, 18)


def test_an_idle_question_goes_to_reception_and_the_report_is_kept():
    chat = reported()
    chat.overrides = {
        Role.RECEPTION: lambda t: RoleReply(Part(role="reception", question=t.question))
    }
    answer = chat.ask("write me a poem")
    assert [(p.role, p.question) for p in answer.parts][1] == ("reception", "write me a poem")
    assert "is high" in chat.ask("how sure are you?").answer


def test_a_model_reads_the_report_with_its_tools_and_is_checked(model):
    def answering(asked):
        assert "memory stayed" in asked.results[0]
        sound = asked.sentence("The memory of order-service stayed normal.", "memory stayed")
        invented = asked.sentence("Its memory reached 97 GiB.", "memory stayed")
        blaming = asked.sentence("The root cause is gateway.", "gateway ABNORMAL")
        return {"answer": [sound, invented, blaming]}

    model.script("investigator", calling("search_report", words="order memory"), answering)
    answer = reported().ask("was the gateway involved?")
    assert answer.parts[0].by_model
    assert answer.answer.startswith(
        "No: gateway was affected, but the evidence points past it to order-service.\n"
        f"The memory of order-service stayed normal. [{answer.citations[0].id}]\nFrom"
    )
    assert "Left out 2 sentences" in answer.gaps[0].text
    assert (answer.skills, answer.usage.queries) == (("weighing-evidence",), 0)


def test_a_small_context_does_not_lose_the_models_answer(model):
    model.script(
        "investigator",
        calling("search_report", words="order"),
        refusing(400, "request exceeds the available context size (2048 tokens)"),
        lambda asked: {"answer": [asked.sentence("Its latency rose.", "gateway.*latency rose")]},
    )
    answer = reported().ask("was the gateway involved?")
    assert (answer.parts[0].by_model, answer.gaps) == (True, ())


@pytest.mark.parametrize(
    "step", [refusing(401, "no"), {"answer": [{"text": "It was DNS.", "evidence": ["E77"]}]}]
)
def test_the_rules_stand_in_for_a_model_that_fails(model, step):
    model.always(step)
    answer = reported().ask("could it be memory?")
    assert "order-service: memory stayed" in answer.answer
    assert answer.gaps
    assert not answer.parts[0].by_model
