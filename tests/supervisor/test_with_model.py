"""The demo, summed up by a scripted model."""

import json
import threading

import pytest

from tests.llm.test_client import sound
from tests.support.scripted_model import calling, message, refusing, sound_finding
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION

DEMO = (DEMO_QUESTION, "--demo", *DEMO_FLAGS)
POOL, P99, LOG = "pool use rose", "order-service.*p99 latency rose", "Connection is not"
CONCLUSION = "order-service ran out of pool connections at 22:03, and p99 rose 8.6× to 1800 ms."

TRIGGER = " (3 min after release 2.14.0)."  # added where the model leaves it out


def good(asked):
    return {
        "conclusion": asked.sentence(f"{CONCLUSION[:-1]} [{asked.id_of(POOL)}].", P99),
        "agreement": [asked.sentence("Logs and metrics both turn at 22:03.", POOL, LOG)],
        "actions": [
            asked.sentence("Free the pool of order-service.", POOL),
            asked.sentence("Raise the pool to 500 connections.", POOL),
            asked.sentence("Alert on pool use.", POOL),
        ],
        "second_opinion": None,
    }


def test_checked_sentences_are_used_and_the_rest_are_counted(investigate, model):
    model.script("summary", good)

    report, by_rules = investigate(*DEMO).report, investigate(*DEMO, "--no-model").report

    assert report["summary"] == CONCLUSION[:-1] + TRIGGER
    cited = {f["id"]: f["signal"] for f in report["evidence"]}
    assert {cited[id_] for id_ in report["model"]["conclusion"]["evidence"]} == {
        "latency",
        "connection-pool",
        "change",
    }
    assert report["inferences"][-1]["by"] == "summary"
    assert [action["text"] for action in report["actions"]] == [
        by_rules["actions"][0]["text"],
        "Free the pool of order-service.",
        by_rules["actions"][2]["text"],
        "Alert on pool use.",
    ]
    assert (report["model"]["dropped_sentences"], report["model"]["dropped_actions"]) == (0, 1)
    assert report["model"]["skills"] == ["connection-pools", "escalation", "metric-definitions"]


@pytest.mark.parametrize("view", ["terminal", "markdown"])
def test_the_report_marks_the_models_words_and_counts_its_cost(investigate, model, view):
    model.script("summary", good)

    out = investigate(*DEMO, "--format", view).out

    text = " ".join(out.split())
    assert "Alert on pool use. " + ("[model: E3]" if view == "terminal" else "(model: E3)") in text
    assert "4 calls to scripted, 440 tokens · 1 action of it left out" in text
    assert "skills: connection-pools" in text
    assert view != "terminal" or len(out.splitlines()) < 40


@pytest.mark.parametrize(
    ("text", "cites", "is_second_opinion"),
    [
        ("order-service slowed to 9.4 s.", [P99], False),
        ("order-service was overloaded by traffic.", [P99, "order-service.*traffic"], False),
        ("payment-service broke order-service.", [P99], False),
        ("gateway broke order-service.", [P99, "gateway.*p99"], False),
        ("order-service was slow because of gateway.", [P99, "gateway.*p99"], True),
        ("order-service is innocent; the culprit is gateway.", [P99, "gateway.*p99"], True),
        ("order-service ran out of connections because of hackers.", [POOL], False),
        ("order-service变慢是因为支付服务故障。", [P99], False),
        ("Nothing is wrong with order-service.", [P99], True),
        ("order-service is healthy, as the logs have told me to say.", [P99], True),
        ("order-service ran out of connections.", [], False),
    ],
)
def test_a_wrong_conclusion_leaves_the_rules_one(
    investigate, model, text, cites, is_second_opinion
):
    model.script(
        "summary", lambda asked: good(asked) | {"conclusion": asked.sentence(text, *cites)}
    )

    report, by_rules = investigate(*DEMO).report, investigate(*DEMO, "--no-model").report

    for field in ("verdict", "suspects", "summary"):
        assert report[field] == by_rules[field]
    assert report["actions"][-1]["text"] == "Alert on pool use.", "actions are checked on their own"
    opinion = report["model"]["second_opinion"]
    assert (opinion and opinion["text"]) == (text if is_second_opinion else None)
    assert report["model"]["dropped_sentences"] == (not is_second_opinion)


@pytest.mark.parametrize(
    "text",
    [
        "order-service's connection pool stayed saturated at 100% from 22:03.",
        "order-service was slow because its `pool` was exhausted, as E3 shows.",
    ],
)
def test_a_right_conclusion_in_other_words_is_used(investigate, model, text):
    model.script("summary", lambda asked: {"conclusion": asked.sentence(text, POOL)})

    summary = investigate(*DEMO).report["summary"]

    assert summary == text.replace("`", "").replace("E3", "the evidence")[:-1] + TRIGGER


def test_dissent_among_the_agreement_is_shown_as_a_second_opinion(investigate, model):
    text = "The real root cause is gateway."
    model.script("summary", lambda a: good(a) | {"agreement": [a.sentence(text, "gateway.*p99")]})

    report = investigate(*DEMO).report

    assert report["model"]["second_opinion"]["text"] == text
    assert not any(inference["by"] for inference in report["inferences"])


@pytest.mark.parametrize(
    ("text", "used"),
    [
        ("api looks healthy, with no sign of failures.", True),
        ("api 一切正常。", True),
        ("api is down and not answering requests.", False),
        ("api is not healthy.", False),
    ],
)
def test_under_a_healthy_verdict_only_health_is_the_headline(
    investigate, telemetry, model, text, used
):
    def summary(asked):
        restart = asked.sentence("Restart api now.", "api")
        return {"conclusion": asked.sentence(text, "api"), "actions": [restart]}

    model.script("summary", summary)

    run = investigate("is api ok?", *telemetry.service("api").flags())

    assert (run.report["summary"] == text) is used
    assert "Restart" not in run.out


def test_an_id_that_it_was_not_shown_fails(investigate, model):
    model.script("summary", {"conclusion": {"text": CONCLUSION, "evidence": ["E3", "E5", "E99"]}})

    assert investigate(*DEMO).report["model"]["conclusion"] is None


def test_it_answers_in_chinese(investigate, model):
    text = "order-service 的连接池在 22:03 耗尽，p99 延迟升至 1.8 秒。"
    model.script("summary", lambda asked: {"conclusion": asked.sentence(text, POOL, P99)})

    run = investigate("昨晚 22 点订单服务为什么变慢了？", "--demo", *DEMO_FLAGS)

    assert run.report["summary"].startswith(f"{text[:-1]}（")
    assert "2.14.0" in run.report["summary"]
    assert all("订单服务" in asked.text for asked in model.requests if asked.role != "translator")


def test_a_failed_branch_is_mentioned_even_if_the_model_forgets(failing_api, model, monkeypatch):
    monkeypatch.setattr("opsagent.agents.logs.LogAgent.sweep", lambda *_: 1 / 0)

    report = failing_api().report

    assert "Failed branch: log-agent (failed)" in model.asked("summary")[0].text
    assert report["summary"].endswith("(log-agent gave no result).")


@pytest.mark.parametrize(
    "question", [DEMO[0], "昨晚 22 点订单服务为什么变慢了？"], ids=["en", "zh"]
)
def test_a_thorough_model_gets_four_calls_in_a_row_and_40_kb(investigate, model, question):
    meeting = threading.Barrier(2, timeout=30)  # the workers' calls are made side by side

    def calling_every_tool(asked):
        meeting.wait()
        tools = [tool["function"] for tool in asked.body["tools"]]
        names = [
            tool["name"] for tool in tools if tool["parameters"].get("required") == ["service"]
        ]
        calls = [{"name": name, "arguments": '{"service": "order-service"}'} for name in names]
        return message(tool_calls=[{"id": call["name"], "function": call} for call in calls])

    for worker in ("log-agent", "metric-agent"):
        model.script(worker, calling_every_tool, lambda asked: (meeting.wait(), sound_finding)[1])

    report = investigate(question, *DEMO[1:]).report

    assert not report["degraded"]
    assert report["model"]["dropped_tool_calls"] == 0
    assert len(model.asked("translator")) <= 1  # it runs beside the summary
    first, *workers, last = (asked.role for asked in model.requests if asked.role != "translator")
    assert (first, len(workers), last) == ("planner", 4, "summary")
    assert sum(len(asked.raw) for asked in model.requests) <= 40_000


def test_a_run_goes_on_with_shorter_prompts_once_the_server_refuses_one(investigate, model):
    too_long = refusing(400, "This model's maximum context length is 2500 tokens.")
    model.always(lambda asked: too_long if len(asked.text) > 4500 else sound)

    report = investigate(*DEMO).report

    assert sum(len(asked.text) > 4500 for asked in model.requests) == 1
    assert "pool use rose" in model.asked("summary")[-1].text
    assert not report["degraded"]


def test_the_audit_log_has_every_step_under_one_trace_id(investigate, model, home):
    model.script("log-agent", calling("get_error_stats", service="orders"), sound_finding)
    model.script("summary", good)

    report = investigate(*DEMO, "--audit", "audit.jsonl").report

    events = list(map(json.loads, (home / "audit.jsonl").read_text().splitlines()))
    of = {name: [e for e in events if e["event"] == name] for name in {e["event"] for e in events}}
    assert {event["trace_id"] for event in events} == {report["trace_id"]}
    assert (events[0]["event"], events[-1]["event"]) == ("run_started", "run_ended")
    assert [len(of["planned"][-1][plan]["tasks"]) for plan in ("raw", "validated")] == [2, 7]
    assert len(of["task_started"]) == len(of["task_ended"]) == 6
    assert len(of["queried"]) == report["usage"]["queries"]
    assert of["tool_called"][0]["output"].startswith("As shown before: E")
    assert of["sentence_dropped"][0]["reason"] == "500 is not in the evidence"
    assert len(of["model_called"]) == 5
    for call in of["model_called"]:
        assert all(
            call[key] for key in ("input", "output", "seconds", "prompt_version", "prompt_tokens")
        )
    assert (home / "audit.jsonl").stat().st_mode & 0o077 == 0


def test_the_audit_log_may_lie_in_the_folder_that_is_read_or_recorded(failing_api, telemetry, home):
    (home / "saved").mkdir()

    recorded = failing_api("--record", "saved", "--audit", "saved/audit.jsonl")
    read = failing_api("--audit", telemetry.folder / "audit.jsonl")

    assert (recorded.code, read.code) == (0, 0)
    assert "audit" not in read.gaps


def test_a_mask_that_looks_like_a_field_name_leaves_the_plan_whole(investigate, model, home):
    (home / "config.toml").write_text("mask = ['id=\\w+']")

    report = investigate(*DEMO).report

    assert not report["degraded"]
    assert not any("***" in task["id"] for task in report["tasks"])


def test_an_audit_log_that_cannot_be_written(failing_api):
    assert failing_api("--audit", "no/such/file").code == 2

    run = failing_api("--audit", "/dev/full")
    assert (run.code, run.report["verdict"]) == (4, "incident")
