"""The history and the memory store, as a conversation uses them."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opsagent.app import history as past
from opsagent.app.conversation import memory_store
from opsagent.app.options import RunOptions
from opsagent.app.runtime import Runtime
from opsagent.domain.diagnosis import Kind
from opsagent.domain.events import Context
from opsagent.errors import UsageError
from opsagent.store import conversations
from opsagent.util.concurrency import Deadline

FIRST, SECOND, POOL = "INC-20260210-01", "INC-20260211-01", "INC-20250918-01"


@pytest.fixture
def runtime(home):
    (home / "config.toml").write_text('[contexts.staging]\ntimezone = "UTC"\n')
    return lambda **options: Runtime(RunOptions(**options))


@pytest.fixture
def context():
    return Context("knowledge", Deadline(60))


@pytest.mark.parametrize(
    ("words", "services", "kind", "expected"),
    [
        ("has this happened before?", (), None, [SECOND, FIRST]),
        ("以前发生过类似的问题吗？", (), None, [SECOND, FIRST]),
        ("have we had trouble with migrations?", (), None, [FIRST]),
        ("以前有过锁等待吗", (), None, [FIRST]),
        ("lock wait timeout", (), None, [FIRST, SECOND]),
        ("", ("API",), None, [FIRST, SECOND]),
        ("kafka trouble in api", ("api",), None, []),
        ("", (), Kind.ERRORS, [FIRST, SECOND]),
        ("", ("mail",), Kind.DISK, []),
        ("kafka rebalance timeout", (), None, []),
        ('migration" OR NEAR(*', (), None, [FIRST]),
    ],
)
def test_search(version_1, runtime, context, words, services, kind, expected):
    incidents = past.search_incidents(runtime(), words, services, kind, 5, context)

    assert ([incident.id for incident in incidents], context.gaps) == (expected, [])


def test_no_words_are_search_syntax(version_1, runtime, context):
    real = runtime()

    @settings(max_examples=50, suppress_health_check=list(HealthCheck))
    @given(st.text() | st.text('"*^:(){}-+ NEARNOT锁\0'))
    def check(words):
        past.search_incidents(real, words, (), None, 5, context)
        assert context.gaps == []

    check()


def test_the_demo_and_each_context_have_their_own_past(version_1, runtime, context):
    demo = runtime(demo=True)

    assert past.find_incident(runtime(), FIRST.lower(), context).fix == "Stopped the migration."
    assert past.find_incident(runtime(context="staging"), FIRST, context) is None
    assert past.find_incident(demo, FIRST, context) is None
    assert past.find_incident(runtime(), POOL, context) is None
    assert (
        past.search_incidents(runtime(context="staging"), "lock wait", (), None, 5, context) == []
    )
    assert [
        incident.id
        for incident in past.search_incidents(demo, "pool exhaustion", (), None, 5, context)
    ] == [POOL]
    named = past.search_incidents(
        demo, "order-service before?", ["order-service"], None, 5, context
    )
    assert [incident.id for incident in named] == [POOL]


def test_a_damaged_store_is_not_taken_for_an_empty_one(store, runtime, context):
    store.write_bytes(b"notes")

    assert past.search_incidents(runtime(), "", (), None, 5, context) == []
    assert [("is damaged" in gap.text, gap.degrades) for gap in context.gaps] == [(True, False)]


def test_memories_last_and_are_kept_apart(runtime, history):
    def opened(name, **options):
        return memory_store(runtime(**options), name, pytest.fail)

    opened("night").save({"query": "q", "focus": "1"})
    opened("night").save({"focus": "2"})
    opened("night", demo=True).save({"query": "simulated"})

    assert [opened("night").load(o) for o in ("query", "focus", "human")] == ["q", "2", None]
    assert opened("day").load("query") is None
    assert opened("night", context="staging").load("query") is None
    assert history("forget", "night").code == 0
    assert opened("night").load("query") is None
    assert opened("night", demo=True).load("query") == "simulated"


def test_the_longest_unused_conversation_makes_room(runtime, history, monkeypatch):
    monkeypatch.setattr(conversations, "MAX_CONVERSATIONS", 2)
    for name, demo in (("a", False), ("b", False), ("a", False), ("c", False), ("d", True)):
        memory_store(runtime(demo=demo), name, pytest.fail).save({"focus": name})

    kept = history("conversations", "--format", "json").report["conversations"]

    assert [conversation["name"] for conversation in kept] == ["d", "c", "a"]


@pytest.mark.parametrize("why", ["read-only", "damaged", "characters"])
def test_a_conversation_goes_on_after_one_warning(version_1, runtime, why):
    if why == "damaged":
        version_1.write_bytes(b"notes")
    if why == "read-only":
        version_1.chmod(0o400)
    text = "x" * (conversations.MAX_CHARACTERS + 1 if why == "characters" else 1)
    before, warnings = version_1.read_bytes(), []
    memory = memory_store(runtime(), "night", warnings.append)

    memory.save({"query": text})
    memory.save({"focus": "{}"})

    assert memory.load("query") == text
    assert [why in warning for warning in warnings] == [True]
    assert version_1.read_bytes() == before


@pytest.mark.parametrize("name", [" ", "x" * 101, "ann@example.com", "a\nb"])
def test_names_that_cannot_be_kept(runtime, name):
    with pytest.raises(UsageError, match="--conversation"):
        memory_store(runtime(), name, pytest.fail)


def test_asking_about_the_past(version_1, ask_it):
    assert (
        "Stopped the migration." in ask_it("have we had an incident with a migration before?").out
    )

    version_1.write_bytes(b"notes")
    run = ask_it("have we had an incident with a migration before?")

    assert "is damaged" in run.err
    assert not run.report["degraded"]


def test_a_recorded_demo_has_its_own_past(trouble, investigate, ask_it, history, tmp_path):
    real = trouble(0).report["id"]
    investigate("what broke last night at 22:00?", "--demo", "--record", tape := tmp_path / "tape")

    run = ask_it("list recent incidents", "--from", tape, "--conversation", "drill")

    assert "INC-20250918-01" in run.out
    assert real not in run.out
    assert history("forget", "drill", "--demo").code == 0


def test_a_number_in_between_does_not_change_what_this_is(trouble, ask_it, telemetry):
    earlier = trouble(-5).report["id"]
    telemetry.service("api", error_ratio=0.2).service("mail").flags()
    flags = ("--from", telemetry.folder, "--now", int(telemetry.end), "--conversation", "night")

    questions = ("what broke?", "what is the p99 of mail?", "has this happened before?")
    runs = [ask_it(question, *flags).report for question in questions]

    assert [run["route"] for run in runs] == [["investigator"], ["query"], ["knowledge"]]
    assert [citation["id"] for citation in runs[-1]["citations"]] == [earlier]


def test_an_incident_is_found_by_the_words_of_its_logs(trouble, ask_it):
    locked = trouble(0, log="Lock wait timeout exceeded").report["id"]
    trouble(3, log="upstream timeout")

    run = ask_it("have we had a lock wait timeout before?").report

    assert [citation["id"] for citation in run["citations"]] == [locked]
    assert "Logs: Lock wait timeout exceeded" in run["answer"]


@pytest.mark.parametrize(
    "question", ["have we had DNS trouble before?", "what fixed INC-20260210-01?"]
)
def test_a_history_that_cannot_be_read_is_not_called_empty(store, ask_it, question):
    store.write_bytes(b"x" * 4096)
    (part,) = ask_it(question).report["parts"]
    assert part["text"] == "The history could not be read."
