import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

import opsagent
from opsagent.app import investigation
from opsagent.app.options import RunOptions
from opsagent.app.runtime import Runtime
from opsagent.conversation.state import RoleReply, RouteStep
from opsagent.domain.answer import Part, Role
from opsagent.domain.events import TaskEnded
from opsagent.domain.logs import LineFilter, LineKind
from opsagent.sources.loki.logql import lines
from tests.support.otlp import receiving
from tests.support.plugins import plugin_file
from tests.support.scripted_model import calling, plan, refusing, sound_finding
from tests.support.stand_ins import serving
from tests.support.talking import NOW, route_to, talk

WHY = "why was order-service slow last night at 22:00?"
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_run_is_one_trace_with_the_id_of_its_report(failing_api, model, monkeypatch, protocol):
    model.script("log-agent", calling("get_error_stats", service="api"), sound_finding)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=on%20call")
    with receiving(monkeypatch, protocol) as receiver:
        report = failing_api().report
        root = receiver.trace()

    assert (root.name, root.trace_id) == ("invoke_agent supervisor", report["trace_id"])
    tasks = [f"invoke_agent {task['agent']}" for task in report["tasks"]]
    assert [name for name in root.names if name != "query"] == [
        "plan",
        *tasks[:2],
        "plan",
        *tasks[2:],
    ]
    assert root.attributes["opsagent.verdict"] == "incident"
    assert root.resource["service.name"] == "opsagent"
    assert receiver.headers[0]["x-team"] == "on call"
    assert not any(span.error for span in root.walk())
    assert root.all("plan")[-1].names == root.one("invoke_agent report").names == ["chat scripted"]
    logs, chats, usage = root.all("invoke_agent log-agent")[-1], root.all("chat"), report["usage"]
    assert logs.names[-3:] == ["chat scripted", "execute_tool get_error_stats", "chat scripted"]
    assert set(logs.children[-2].names) == {"query"}
    assert logs.children[-2].attributes == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "get_error_stats",
        "gen_ai.tool.call.id": "c1",
        "gen_ai.tool.type": "function",
    }
    assert logs.children[-1].attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "scripted",
        "gen_ai.agent.name": "log-agent",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
        "server.address": "127.0.0.1",
        "server.port": model.requests[0].http.server.server_port,
    }
    assert (len(chats), len(root.all("query"))) == (usage["model_calls"], usage["queries"])
    for span in root.walk():
        is_client = span.name.startswith(("chat", "query"))
        assert span.raw.kind == (Span.SPAN_KIND_CLIENT if is_client else Span.SPAN_KIND_INTERNAL)


def test_a_question_is_one_trace_with_its_investigation_inside(receiver, ask_it, home):
    answer = ask_it(WHY, "--demo", "--now", NOW, "--audit", "audit").report

    root, events = receiver.trace(), (home / "audit").read_text().splitlines()
    assert root.name == "invoke_workflow ask"
    assert root.names == ["invoke_agent router", "invoke_agent investigator"]
    assert root.children[1].names == ["invoke_agent supervisor"]
    assert len(root.one("invoke_agent supervisor").all("query")) == answer["usage"]["queries"] > 0
    assert root.trace_id == answer["trace_id"] == answer["parts"][0]["report"]["trace_id"]
    assert {json.loads(event)["trace_id"] for event in events} == {root.trace_id}
    assert {key for event in events for key in json.loads(event)} == {
        *("time", "trace_id", "event", "question", "role", "outcome", "raw", "validated", "task"),
        *("record", "task_id", "input", "output", "error", "seconds", "source", "verdict"),
        "degraded",
    }


def test_a_role_beside_an_investigation_keeps_its_own_queries(receiver, model, monkeypatch):
    model.script("planner", plan())
    model.script("summary", refusing(400, "no"))
    route_to(monkeypatch, RouteStep(Role.INVESTIGATOR, WHY), RouteStep(Role.QUERY, "how many?"))
    investigated, conversation = threading.Event(), talk()

    def query(turn):
        assert investigated.wait(30)
        with turn.context.querying("mine", "the role's"):
            return RoleReply(Part(role=Role.QUERY, question="", text="1"))

    conversation.overrides = {Role.QUERY: query}
    conversation.ask(WHY, lambda event: isinstance(event, TaskEnded) and investigated.set())

    root = receiver.trace()
    assert root.one("invoke_agent query").names == ["query"]
    assert "query" in root.one("invoke_agent log-agent").names
    assert root.one("invoke_agent report-agent").one("chat").error == "ModelError"


def test_an_investigation_that_is_refused_fails_inside_a_question_that_does_not(receiver):
    talk(services=["no-such-service"]).ask(WHY)

    root = receiver.trace()
    assert root.one("invoke_agent supervisor").error == "UsageError"
    assert root.one("invoke_agent investigator").attributes["opsagent.outcome"] == "asked_back"
    assert not root.error


def test_a_role_that_hangs_times_out_and_its_late_work_is_left_out(receiver, monkeypatch):
    route_to(monkeypatch, RouteStep(Role.QUERY, "how many?"))
    released, conversation, threads = threading.Event(), talk(timeout=0.2), []

    def query(turn):
        threads.append(threading.current_thread())
        with turn.context.querying("mine", "stuck"):
            released.wait(30)
        return RoleReply(Part(role=Role.QUERY, question="", text="1"))

    conversation.overrides = {Role.QUERY: query}
    conversation.ask("how many?")
    released.set()
    threads[0].join()

    assert [span.error for span in receiver.trace().children[1].walk()] == ["timeout", "timeout"]


def test_failed_and_timed_out_tasks_are_errors_with_the_query_to_blame(receiver, investigate):
    with serving(lambda r: r.hang()) as hung, serving(lambda r: r.answer(403, "no")) as refused:
        investigate("what broke?", "--prometheus", hung, "--loki", refused, "--timeout", 1)

    root = receiver.trace()
    metrics, logs = root.one("invoke_agent metric-agent"), root.one("invoke_agent log-agent")
    assert (metrics.error, logs.error) == ("timeout", "failed")
    assert "did not finish within" in metrics.raw.status.message
    assert {(span.name, span.error) for span in metrics.children} == {
        ("query Prometheus", "timeout")
    }
    assert {(span.name, span.error) for span in logs.children} == {("query Loki", "SourceError")}
    assert logs.children[0].attributes["server.port"] == int(refused.rpartition(":")[2])
    assert root.attributes["opsagent.degraded"] is True


def test_an_interrupted_run_ends_its_spans(receiver):
    def interrupt(event):
        if isinstance(event, TaskEnded):
            raise KeyboardInterrupt

    with serving(lambda r: r.hang()) as hung, serving(lambda r: r.answer(403, "no")) as refused:
        runtime = Runtime(RunOptions(prometheus=hung, loki=refused, timeout=2))
        with pytest.raises(KeyboardInterrupt):
            investigation.investigate(runtime, WHY, listener=interrupt)

    root = receiver.trace()
    assert root.error == root.one("invoke_agent metric-agent").error == "KeyboardInterrupt"


def test_runs_side_by_side_get_a_trace_each(receiver, telemetry):
    telemetry.service("api", error_ratio=0.2).flags()

    def run(number):
        if number % 2:
            return opsagent.investigate("what broke?", paths=telemetry.folder)
        return (
            talk(demo=False, paths=[telemetry.folder], now=None).ask("what broke?").parts[0].report
        )

    with ThreadPoolExecutor(12) as pool:
        reports = list(pool.map(run, range(12)))

    counts = {root.trace_id: len(root.all("query")) for root in receiver.traces()}
    assert counts == {report.trace_id: report.usage.queries for report in reports}
    assert len(counts) == 12
    assert all(counts.values())


def test_text_is_masked_and_bounded(receiver, failing_api, home):
    body = """
    def sweep(self, assignment):
        with assignment.context.querying("db at https://u:hunter2pw@db.example", "x" * 99_999):
            raise RuntimeError("password=hunter2pw for kim@example.com " + "y" * 99_999)
    """
    failing_api("--plugin", plugin_file(home, body))

    task = receiver.trace().one("invoke_agent my-agent")
    assert (task.error, task.one("query db").error) == ("failed", "RuntimeError")
    assert "password=[masked]" in task.one("query db").raw.status.message
    assert b"hunter2pw" not in receiver.sent
    assert b"kim@" not in receiver.sent
    assert len(receiver.sent) < 15_000


def test_words_from_log_lines_stay_out_of_queries_without_the_opt_in(receiver, monkeypatch):
    words = b"Connection is not available"

    opsagent.investigate(WHY, demo=True)
    assert (b"contains=?" in receiver.sent, words in receiver.sent) == (True, False)
    monkeypatch.setenv(CAPTURE, "true")
    opsagent.investigate(WHY, demo=True)

    assert words in receiver.sent


def test_they_stay_out_of_logql_too(receiver, failing_api, home):
    sought = LineFilter(LineKind.ERROR, contains=('a "zebra" \\', "zebra"))
    body = f"""
    def sweep(self, assignment):
        with assignment.context.querying("db at http://db", {lines(['app="api"'], sought)!r}):
            return Finding()
    """
    failing_api("--plugin", plugin_file(home, body))

    query = receiver.trace().one("query db").attributes["opsagent.query"]
    assert query.startswith('{app="api"} |= ? |= ? ')
    assert b"zebra" not in receiver.sent


def test_content_goes_out_only_by_opt_in(receiver, failing_api, model, monkeypatch):
    steps = calling("get_error_stats", service="api"), sound_finding
    model.script("log-agent", *steps, *steps)
    question = "what broke on the zebra night? token=hunter2pw12345"

    failing_api(about=question)
    assert b"chat scripted" in receiver.sent
    assert not any(text in receiver.sent for text in (b"zebra", b"You are", b"error lines rose"))
    monkeypatch.setenv(CAPTURE, "SPAN_ONLY")
    failing_api(about=question)

    root = receiver.traces()[1]
    first, tool, last = (s.attributes for s in root.all("invoke_agent log-agent")[-1].children)
    assert "zebra" in root.attributes["gen_ai.input.messages"]
    assert b"hunter2pw" not in receiver.sent
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"service": "api"}
    assert json.loads(first["gen_ai.output.messages"])[0]["parts"][0]["name"] == "get_error_stats"
    messages = json.loads(last["gen_ai.input.messages"])
    assert [message["role"] for message in messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "user",
    ]
    assert messages[-2]["parts"][0]["response"] == tool["gen_ai.tool.call.result"]
