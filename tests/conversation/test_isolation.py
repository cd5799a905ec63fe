"""Checks the requests that the model receives. Commands share nothing but the store."""

import json
from datetime import datetime
from itertools import combinations

import pytest

from tests.support import servers
from tests.support.scripted_model import SOUND, sound_finding
from tests.support.talking import NOW

QUESTIONS = {
    "reception": "good evening, it is {} here and I am new to all this",
    "knowledge": "what does the runbook say about pool exhaustion, {}?",
    "query": "how many {} widgets does order-service have?",
    "investigator": "could it be {} memory?",
}
MARKS = dict(zip(QUESTIONS, ("aardvark", "bandicoot", "capybara", "dromedary"), strict=True))
REPLIES = {
    "reception": {"answer": "Good evening to you."},
    "knowledge": {"answer": "", "citations": []},
    "query": {},
    "investigator": {"answer": []},
}


def answering(asked):
    if asked.role == "router":
        question = asked.text.rpartition("Question: ")[2]
        role = next((r for r, q in QUESTIONS.items() if q[:8] in question), "investigator")
        return {"parts": [{"role": role}]}
    return REPLIES[asked.role] if asked.role in REPLIES else SOUND.get(asked.role, sound_finding)


@pytest.fixture
def say(model, ask_it):
    model.always(answering)

    def run(question, *flags, name="night"):
        """The answer, and the requests that it took."""
        before = len(model.requests)
        flags = ("--demo", "--now", NOW, "--conversation", name, *flags)
        return ask_it(question, *flags).report, model.requests[before:]

    return run


def test_no_role_sees_another_s_history(say, model):
    say("why was order-service slow last night?", "--no-model")
    answers = {}
    for role, question in QUESTIONS.items():
        answer, _ = say(question.format(MARKS[role]))
        assert answer["route"] == [role]
        answers[role] = " ".join(answer["answer"].split())[:60]
    for role, question in QUESTIONS.items():
        _, requests = say(question.format("zebu"))
        own = next(request for request in requests if request.role == role)
        assert MARKS[role] in own.text, "it remembers its own question"
        assert answers[role] in own.text, "and its own answer"
    _, investigation = say("why is gateway failing?")
    assert {"planner", "log-agent", "metric-agent", "summary"} <= {r.role for r in investigation}

    for request in model.requests:
        for role in QUESTIONS.keys() - {request.role}:
            assert answers[role] not in request.text, (role, request.role)
            # Each question was put to the router, so those are its own history.
            assert request.role == "router" or MARKS[role] not in request.text, (role, request.role)


def test_no_tool_is_shared(say, model, ask_it, tmp_path):
    say("why was order-service slow last night?")
    for role in ("investigator", "reception", "knowledge"):
        say(QUESTIONS[role].format("zebu"))
    now = int(datetime.fromisoformat(f"{NOW}Z").timestamp())
    samples = (
        f'http_requests_total{{job="api",code="200"}} {n} {now - 600 + 15 * n}' for n in range(40)
    )
    # The query role has tools only where there is PromQL.
    with servers.prometheus(tmp_path, ["\n".join([*samples, "# EOF\n"])]) as url:
        ask_it("how many widgets does api have?", "--prometheus", url, "--now", NOW)

    tools = {}
    for request in model.requests:
        tools.setdefault(request.role, set()).update(request.tools)
    assert {role for role in tools if tools[role]} >= {*QUESTIONS, "log-agent", "metric-agent"}
    for first, second in combinations(tools.values(), 2):
        assert first.isdisjoint(second)


@pytest.mark.parametrize("role", ["reception", "knowledge", "query"])
def test_no_conversation_or_context_sees_another_s(say, home, role):
    (home / "config.toml").write_text('[contexts.eu]\ntimezone = "UTC"\n[contexts.us]\n')

    def sent(mark, context, name):
        _, requests = say(QUESTIONS[role].format(mark), "--context", context, name=name)
        assert role in {request.role for request in requests}
        return json.dumps([request.body for request in requests])

    sent("aardvark", "eu", "night")
    assert "aardvark" not in sent("bandicoot", "eu", "day")
    elsewhere = sent("capybara", "us", "night")
    assert "aardvark" not in elsewhere
    again = sent("zebu", "eu", "night")
    assert [mark for mark in MARKS.values() if mark in again] == ["aardvark"]


def test_a_report_outlasts_a_restart_in_its_own_conversation_only(ask_it):
    def say(question, *flags):
        return ask_it(question, "--demo", "--now", NOW, *flags).report["answer"]

    say("why was order-service slow last night?", "--conversation", "night")
    assert "E3 order-service" in say("show E3", "--conversation", "night")
    assert "no report" in say("show E3", "--conversation", "day")
    assert "no report" in say("show E3")


def test_a_hand_off_carries_its_question_and_nothing_else(say, model):
    say("why was order-service slow last night?", "--no-model")
    handoff = {"to": "knowledge", "question": "what is the runbook for pool exhaustion?"}
    model.script("investigator", {"answer": [], "handoff": handoff})
    answer, _ = say(QUESTIONS["investigator"].format("dromedary"))
    assert answer["route"] == ["investigator", "knowledge"]
    text = model.asked("knowledge")[0].text
    assert handoff["question"] in text
    assert "dromedary" not in text
    assert "memory stayed" in model.asked("investigator")[0].text
    assert "memory stayed" not in text
