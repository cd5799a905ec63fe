import threading
from itertools import pairwise

import pytest

from opsagent.app import history
from opsagent.conversation.state import (
    MAX_EXCHANGES,
    CurrentSubject,
    Defaults,
    Handoff,
    Memory,
    ModelHandoff,
    RoleReply,
    RouteStep,
)
from opsagent.domain.answer import Part, Role
from opsagent.domain.events import RoleEnded
from opsagent.errors import SourceError, UsageError
from tests.support.talking import route_to, talk

RING = [Role.RECEPTION, Role.KNOWLEDGE, Role.QUERY, Role.INVESTIGATOR, Role.HUMAN]


def replying(text="ok", to=None, outcome="answered", **reply):
    def respond(turn):
        part = Part(role=turn.step.role, question=turn.question, text=text, outcome=outcome)
        return RoleReply(part, to and Handoff(to=to, question=f"for {to}"), **reply)

    return respond


@pytest.fixture
def scripted(monkeypatch):
    def begin(steps, timeout=None, **roles):
        route_to(
            monkeypatch, *(RouteStep(Role(x), "q") if isinstance(x, str) else x for x in steps)
        )
        chat = talk(timeout=timeout)
        chat.overrides = {Role(name): respond for name, respond in roles.items()}
        return chat

    return begin


@pytest.mark.parametrize(("setting", "hops"), [(None, 3), ("1", 1), ("4", 4)])
def test_roles_that_hand_on_for_ever_stop_at_the_limit(scripted, monkeypatch, setting, hops):
    if setting:
        monkeypatch.setenv("OPSAGENT_HOPS", setting)
    ring = {role: replying(to=following) for role, following in pairwise([*RING, RING[0]])}
    answer = scripted(["reception"], **ring).ask("go")
    assert (list(answer.route), answer.hops) == (RING[:hops], hops)
    assert f"at most {hops} hop" in answer.gaps[0].text


@pytest.mark.parametrize("steps", [["query"], ["query", "query"], ["query", "knowledge"]])
def test_no_role_runs_twice(scripted, steps):
    chat = scripted(steps, query=replying(to="knowledge"), knowledge=replying(to="query"))
    assert chat.ask("go").route == ("query", "knowledge")


def test_not_covered_ends_its_own_line_only(scripted):
    stuck, going = replying(to="investigator", outcome="not_covered"), replying(to="human")
    chat = scripted(["knowledge", "query"], knowledge=stuck, query=going, human=replying())
    assert chat.ask("go").route == ("knowledge", "query", "human")


@pytest.mark.parametrize(
    "handoff",
    ["query", 7, {}, {"to": "root", "question": "x"}, {"to": "query"}, [{"to": "query"}]],
)
def test_a_hand_off_that_does_not_parse_is_none(model, scripted, handoff):
    def respond(turn):
        reply = turn.role_model.consult(turn.question, "", ModelHandoff)
        return RoleReply(replying()(turn).part, reply.handoff)

    model.script(
        "investigator", {"handoff": handoff}, {"handoff": {"to": "query", "question": "x"}}
    )
    chat = scripted(["investigator"], investigator=respond, query=replying())
    assert chat.ask("go").route == ("investigator",)
    assert [part.question for part in chat.ask("go").parts] == ["q", "x"]


def test_independent_steps_run_at_the_same_time(scripted):
    both_here = threading.Barrier(2, timeout=30)

    def meeting(turn):
        both_here.wait()
        return replying()(turn)

    answer = scripted(["knowledge", "query"], knowledge=meeting, query=meeting).ask("go")
    assert [(part.role, part.stage) for part in answer.parts] == [("knowledge", 1), ("query", 1)]


def test_a_step_that_waits_gets_the_subject_of_the_one_before(scripted):
    chat = scripted(
        ["query", RouteStep(Role.KNOWLEDGE, "q", waits=True)],
        query=replying(subject=CurrentSubject(services=("api",))),
        knowledge=lambda turn: replying(turn.focus.subject.services[0])(turn),
    )
    assert [(part.text, part.stage) for part in chat.ask("go").parts] == [("ok", 1), ("api", 2)]


@pytest.mark.parametrize(("role", "services"), [("reception", ("api",)), ("query", ())])
def test_only_reception_changes_the_defaults(scripted, role, services):
    chat = scripted([role], **{role: replying(defaults=Defaults(services=("api",)))})
    chat.ask("go")
    assert chat.focus().defaults.services == services


@pytest.mark.parametrize(
    ("error", "outcome"), [(SourceError, "failed"), (UsageError, "asked_back")]
)
def test_one_role_s_error_does_not_cost_the_other_s_answer(scripted, error, outcome):
    def failing(turn):
        raise error("No.")

    answer = scripted(["query", "knowledge"], query=failing, knowledge=replying()).ask("go")
    assert [part.outcome for part in answer.parts] == [outcome, "answered"]


def test_a_role_that_hangs_is_left_behind(scripted):
    freed = threading.Event()
    answer = scripted(["query"], timeout=0.1, query=lambda turn: freed.wait(60)).ask("go")
    freed.set()
    assert answer.parts[0].outcome == "failed"
    assert "Raise --timeout" in answer.answer


def test_memory_is_bounded(scripted):
    chat = scripted([RouteStep(Role.QUERY, "q" * 3000)], query=replying("a" * 50_000))
    sizes = []
    for _ in range(3 * MAX_EXCHANGES):
        chat.ask("q" * 3000)
        sizes.append(sum(map(len, chat.memory_store.texts.values())))
    assert sizes[0] < sizes[MAX_EXCHANGES - 1] == sizes[-1] < 100_000
    assert (
        len(Memory.model_validate_json(chat.memory_store.texts["query"]).exchanges) == MAX_EXCHANGES
    )


def test_a_cancelled_question_saves_not_even_a_finished_investigation(scripted, monkeypatch):
    saved, ended, interrupting = [], threading.Event(), [KeyboardInterrupt]
    monkeypatch.setattr(
        history, "save_report", lambda report, runtime: saved.append(report) or report
    )

    def slower(turn):
        assert ended.wait(60)
        if interrupting:
            raise interrupting.pop()
        return replying()(turn)

    chat = scripted([RouteStep(Role.INVESTIGATOR, "is gateway ok?"), "query"], query=slower)
    with pytest.raises(KeyboardInterrupt):
        chat.ask("go", lambda event: isinstance(event, RoleEnded) and ended.set())
    assert (saved, chat.memory_store.texts) == ([], {})
    chat.ask("go")
    assert len(saved) == 1
