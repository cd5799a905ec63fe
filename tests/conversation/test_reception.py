"""Reception, the hand-off to a person and the router's model call, in whole conversations."""

import pytest

from opsagent.app.conversation import start_conversation
from opsagent.app.options import RunOptions
from opsagent.cli.console import exiting_cleanly
from opsagent.cli.output import load_runtime
from opsagent.conversation.state import CurrentSubject, Defaults, RoleReply
from opsagent.domain.answer import Outcome, Part, Role
from tests.support.scripted_model import calling, refusing

ORDERS, PAYMENTS = "order-service", "payment-service"


def echo(turn):
    text = f"{'more on' if turn.step.follows_up else 'about'} {turn.question}"
    part = Part(role=turn.step.role, question=turn.question, text=text)
    return RoleReply(
        part, subject=CurrentSubject(services=(ORDERS,), start=0, end=3600, incident="INC-1")
    )


@pytest.fixture
def start():
    def conversation(**choices):
        with (
            exiting_cleanly() as stderr,
            load_runtime(RunOptions(demo=True, tz="UTC", **choices), stderr) as runtime,
        ):
            talk = start_conversation(runtime, None, pytest.fail)
        talk.overrides = dict.fromkeys((Role.KNOWLEDGE, Role.QUERY, Role.INVESTIGATOR), echo)
        return talk

    return conversation


def test_it_says_what_there_is_and_declines_the_rest(start):
    talk = start()
    assert talk.ask("hi").answer.startswith("Hello")
    assert PAYMENTS in talk.ask("有哪些服务？").answer
    assert talk.backend.connected()[0] in talk.ask("what is connected?").answer
    assert talk.ask(f"write a poem about {ORDERS}").answer.startswith("That is not something")


@pytest.mark.parametrize(
    ("reply", "completed"),
    [
        ("payment", f"{PAYMENTS}: it's slow"),
        ("payment, since 2pm", f"{PAYMENTS}: it's slow since 2pm"),
        ("all of them", "all services: it's slow"),
    ],
)
def test_a_vague_request_gets_one_question_and_is_then_handed_on(start, reply, completed):
    talk = start()
    assert talk.ask("it's slow").parts[0].outcome is Outcome.ASKED_BACK
    assert "The nearest: payment-service" in talk.ask("paymnt").answer
    answer = talk.ask(reply)
    assert (answer.route, answer.answer) == (("reception", "investigator"), f"about {completed}")
    talk.ask("thanks")
    assert talk.ask("and yesterday?").answer == "more on and yesterday?"


BEFORE = Defaults(services=(ORDERS,), window="last 3 hours", zone="Europe/Berlin")


@pytest.mark.parametrize(
    ("message", "changed"),
    [
        ("use payment from now on", {"services": (PAYMENTS,)}),
        ("change the default service from order to payment", {"services": (PAYMENTS,)}),
        ("use payment instead of order from now on", {"services": (PAYMENTS,)}),
        ("use order and payment by default", {"services": (ORDERS, PAYMENTS)}),
        ("use the payment service from now on", {"services": (PAYMENTS,)}),
        ("把默认服务改成payment", {"services": (PAYMENTS,)}),
        ("以后都看payment-service", {"services": (PAYMENTS,)}),
        ("default to the last 2 hours", {"window": "the last 2 hours"}),
        ("set the window to 30m", {"window": "last 30m"}),
        ("默认看最近两小时", {"window": "最近两小时"}),
        ("switch to Tokyo time", {"zone": "Asia/Tokyo"}),
        ("can you set my timezone to America/New_York?", {"zone": "America/New_York"}),
        ("show times in UTC", {"zone": "UTC"}),
        ("把时区改成上海", {"zone": "Asia/Shanghai"}),
        ("forget the default service", {"services": ()}),
        ("stop using order-service", {"services": ()}),
        ("clear the default window and use UTC", {"window": None, "zone": "UTC"}),
        ("reset my defaults", {"services": (), "window": None, "zone": None}),
        ("what are my defaults?", {}),
        ("is the default service payment?", {}),
        ("don't use payment from now on", {}),
        ("默认服务是什么", {}),
        ("use the payment dashboard from now on", {}),
        ("use nonesuch from now on", {}),
        ("use payment from now on and switch to Narnia time", {}),
        ("set the default window to banana", {}),
        ("default to tomorrow", {}),
    ],
)
def test_only_what_was_asked_for_and_is_valid_changes(start, message, changed):
    talk = start()
    talk.ask("use order-service from now on, default to last 3 hours and use Berlin time")
    assert talk.focus().defaults == BEFORE
    answer = talk.ask(message)
    assert answer.route == ("reception",)
    assert talk.focus().defaults == BEFORE.model_copy(update=changed)
    assert answer.answer.count(" is now ") == len(changed)


def test_a_missing_value_is_asked_for(start):
    talk = start()
    assert "Which time zone?" in talk.ask("change the time zone").answer
    talk.ask("Sydney")
    assert talk.focus().defaults == Defaults(zone="Australia/Sydney")


def test_only_two_complaints_running_reach_a_person(start):
    talk = start()
    said = ["that's not helpful", "p99 of order?", "useless", "that doesn't help either"]
    answers = [talk.ask(message) for message in said]
    assert [answer.route[0] for answer in answers] == ["reception", "query", "reception", "human"]
    for fact in ("OPSAGENT_ESCALATION", "A: about p99 of order?", ORDERS, "INC-1", "00:00–01:00"):
        assert fact in answers[-1].answer


def test_a_person_is_named_with_no_model_call(start, model, monkeypatch):
    monkeypatch.setenv("OPSAGENT_ESCALATION", "sre@example.com")
    assert start().ask("转人工").answer.startswith("Contact: sre@example.com\n")
    assert not model.requests


def test_a_context_has_its_own_contact(ask_it, home):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(
        'escalation = "#ops"\n[contexts.eu]\nescalation = "#ops-eu"\n'
        '[contexts.eu.prometheus]\nurl = "http://prometheus.invalid"\n'
    )
    answer = ask_it("get me a human", "--context", "eu").report["answer"]
    assert answer.startswith("Contact: #ops-eu\n")


def parts(*pairs):
    return {"parts": [{"role": role, "question": question} for role, question in pairs]}


COMPOUND = "what was cart's p99 yesterday and why was it slow?"
RULED = ["what was cart's p99 yesterday", "why was cart slow yesterday?"]


@pytest.mark.parametrize(
    ("step", "questions"),
    [
        (parts(("knowledge", "anything at all")), [COMPOUND]),
        (
            parts(("query", "cart's p99 yesterday"), ("investigator", "why was cart slow")),
            ["cart's p99 yesterday", "why was cart slow"],
        ),
        (parts(("query", "cart's p99 today"), ("investigator", "why slow yesterday")), RULED),
        (parts(("query", "cart's p99 yesterday"), ("investigator", "why was basket slow")), RULED),
        (parts(("query", "p99 yesterday"), ("investigator", "why was it slow")), RULED),
        (refusing(400, "no"), RULED),
    ],
)
def test_a_model_routes_but_only_in_the_users_words(start, model, step, questions):
    model.always(step)
    assert [part.question for part in start().ask(COMPOUND).parts] == questions
    assert not model.asked("router")[0].tools


def test_an_unknown_role_is_reception(start, model):
    model.script("router", parts(("wizard", "")))
    model.script("reception", {"text": "Das kann ich nicht."})
    assert start().ask("zaubere mir bitte etwas").route == ("reception",)


def test_a_model_words_the_greeting_with_its_own_tools(start, model):
    text = f"你好，可以问我 {ORDERS} 的情况。"
    model.script("reception", calling("list_service_names"), {"text": text})
    (part,) = start().ask("你好").parts
    assert (part.text, part.by_model) == (text, True)
    assert not model.asked("router")


@pytest.mark.parametrize("text", ["Hi! The p99 is 120 ms.", "I've set the zone to Tokyo.", ""])
def test_a_models_claims_are_dropped(start, model, text):
    model.script("reception", {"text": text, "handoff": {"to": "query", "question": "p99"}})
    talk = start()
    (part,) = talk.ask("hello").parts
    assert (part.text[:6], part.by_model, talk.focus().defaults) == ("Hello.", False, Defaults())
