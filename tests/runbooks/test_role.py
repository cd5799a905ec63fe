import pytest

from opsagent.app import history
from opsagent.app.conversation import start_conversation
from opsagent.app.options import RunOptions
from opsagent.app.runtime import Runtime
from opsagent.conversation.state import CurrentSubject, Focus
from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.report import PastIncident


def incident(day, service, kind, fix=None):
    about = {"service": service, "kind": kind, "fix": fix, "summary": f"{service} broke."}
    return PastIncident(id=f"INC-202609{day}-01", time=int(day), verdict=Verdict.INCIDENT, **about)


HISTORY = [
    NOW := incident(18, "order-service", Kind.CONNECTION_POOL),
    AGAIN := NOW.model_copy(update={"id": "INC-20260918-02"}),
    EARLIER := incident(11, "order-service", Kind.CONNECTION_POOL, "Added an index."),
    DNS := incident(10, "payment-service", Kind.DNS),
    CPU := incident("09", "mail", Kind.CPU, "Stopped the export."),
]


@pytest.fixture
def conversation(monkeypatch):
    def search(runtime, words, services, kind, limit, context):
        anything = not (words or services or kind)
        return [i for i in HISTORY if anything or i.kind is kind or i.service in services][:limit]

    monkeypatch.setattr(history, "search_incidents", search)
    monkeypatch.setattr(
        history, "find_incident", lambda _, id_, __: {i.id: i for i in HISTORY}.get(id_)
    )
    return start_conversation(Runtime(RunOptions(demo=True)), None, pytest.fail)


def cited(answer):
    return [citation.id or citation.heading.rpartition(" > ")[2] for citation in answer.citations]


def investigated(conversation, service=NOW.service):
    subject = CurrentSubject(services=(service,), kind=NOW.kind, incident=NOW.id, start=17, end=19)
    conversation.memory_store.save({"focus": Focus(subject=subject).model_dump_json()})


def test_a_quote_keeps_its_lines(conversation):
    answer = conversation.ask("how do I restart the consumer?").answer
    assert answer.startswith("From consumer.md:14, Kafka consumers > Restart the consumer:\n")
    assert "\nkubectl -n shop rollout restart deployment/CONSUMER\n" in answer


@pytest.mark.parametrize(
    ("questions", "wanted"),
    [
        (["连接池耗尽怎么处理？"], ["Connection pool exhausted"]),
        (["runbook for pool exhaustion?", "and for DNS?"], ["DNS lookups fail"]),
        (["连接池耗尽怎么处理？", "那证书呢？"], ["Certificate expired"]),
        (["runbook for pool exhaustion?", "and payment-service?"], ["Connection pool exhausted"]),
        (["the consumer", "how do I restart it?"], ["Restart the consumer"]),
        (["runbook for DNS?", "has this happened before?"], [DNS.id]),
        (["have we had pool exhaustion before?", "and for DNS?"], [DNS.id]),
        (["以前发生过域名解析问题吗？"], [DNS.id]),
        (["what should I do before I restart the consumer?"], ["Restart the consumer"]),
        (["what fixed inc-20260911-01?"], [EARLIER.id]),
        ([f"what was {DNS.id}?", "is there a runbook for it?"], ["DNS lookups fail"]),
        ([f"anything like {EARLIER.id}?"], [EARLIER.id, NOW.id, AGAIN.id]),
        (["has order-service had DNS trouble before?"], []),
        (["has the redis pool been exhausted before?"], []),
        (["list recent incidents"], [NOW.id, AGAIN.id, EARLIER.id]),
        ([f"what was {DNS.id}?", "past incidents with DNS"], [DNS.id]),
        (["runbook for high CPU?"], [CPU.id]),
    ],
)
def test_what_is_cited(conversation, questions, wanted):
    assert [cited(conversation.ask(question)) for question in questions][-1] == wanted


@pytest.mark.parametrize(
    "question", ["has this happened before?", "这个问题以前发生过吗？", "past pool incidents"]
)
def test_an_incident_is_not_its_own_precedent(conversation, question):
    conversation.ask("runbook for DNS?")
    investigated(conversation)
    assert cited(conversation.ask(question)) == [EARLIER.id]
    assert "Fix: Added an index." in conversation.ask("what fixed it?").answer


@pytest.mark.parametrize("service", ["order-service", "shop/checkout"])
def test_the_runbook_for_what_was_just_investigated(conversation, service):
    investigated(conversation, service)
    assert cited(conversation.ask("what does the runbook say?")) == ["Connection pool exhausted"]


@pytest.mark.parametrize(
    "question",
    ["how do I restart redis?", "what fixed INC-20200101-01?", "was the disk full in the past?"],
)
def test_it_never_guesses(conversation, question):
    (part,) = conversation.ask(question).parts
    assert (part.outcome, part.citations) == ("not_covered", ())
    assert "not cover" in part.text


@pytest.mark.parametrize("question", ["what does the runbook say?", "has this happened before?"])
def test_with_nothing_to_go_by_it_asks(conversation, question):
    assert conversation.ask(question).parts[0].outcome == "asked_back"


def test_an_unrecorded_fix_is_not_made_up(conversation):
    assert f"history resolve {DNS.id}" in conversation.ask(f"what fixed {DNS.id}?").answer


def test_with_no_runbooks_it_says_how_to_add_some(ask_it):
    run = ask_it("what's our runbook for pool exhaustion?")
    assert (run.code, run.report["parts"][0]["outcome"]) == (0, "not_covered")
    assert "--runbooks DIR" in run.report["answer"]


@pytest.mark.parametrize("question", ["what runbooks do we have?", "list runbooks", "有哪些手册"])
def test_the_runbooks_that_can_be_read_are_listed(ask_it, tmp_path, question):
    (folder := tmp_path / "books" / "db").mkdir(parents=True)
    (folder / "pool.md").write_text("# Pool\n\nRaise its size.")
    (folder.parent / "dns.txt").write_text("Flush the cache.")
    (folder / "dump.md").write_bytes(b"\x89PNG\0\0\1")

    answer = ask_it(question, "--runbooks", folder.parent).report

    assert answer["answer"].startswith("I have 2 runbooks: db/pool.md and dns.txt.")
    assert ask_it(question).report["answer"].startswith("No runbooks are connected")


def test_asking_for_the_runbooks_on_a_topic_is_a_search(conversation):
    assert conversation.ask("which runbooks do we have for pool exhaustion?").answer.startswith(
        "From "
    )
