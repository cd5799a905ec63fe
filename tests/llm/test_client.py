"""The real openai package, against a server that misbehaves as real ones do."""

import json
import os
import threading

import pytest

from tests.support import servers
from tests.support.scripted_model import (
    SOUND,
    calling,
    message,
    refusing,
    sound_finding,
    sound_plan,
)

KEY = "my-" + "own-secret"


def sound(asked):
    return SOUND.get(asked.role, sound_finding)


def assert_went_well(run):
    assert (run.code, run.report["degraded"]) == (0, False), run.gaps
    assert run.report["model"]["conclusion"]


def test_a_key_alone_does_not_turn_the_model_on(failing_api, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert failing_api("--no-model").report["model"] is None
    monkeypatch.delenv("OPSAGENT_MODEL")
    assert failing_api().report["usage"]["model_calls"] == 0
    assert not model.requests

    assert failing_api("--model", "other").report["model"]["name"] == "other"
    assert model.requests[0].http.headers["Authorization"] == f"Bearer {KEY}"


def test_no_temperature_or_token_cap_is_sent_unless_set(failing_api, model):
    run = failing_api()

    assert_went_well(run)
    fields = {field for asked in model.requests for field in asked.body}
    assert fields == {"model", "messages", "response_format", "tools"}
    assert run.report["usage"].items() >= {"model_calls": 4, "prompt_tokens": 400}.items()


def test_headers_body_fields_a_query_and_a_model_per_role(failing_api, model, home, monkeypatch):
    (home / "config.toml").write_text(
        '[llm]\nheaders = {api-key = "azure-key"}\nbody = {seed = 7}\nmodels = {summary = "big"}'
    )
    monkeypatch.setenv("OPENAI_BASE_URL", os.environ["OPENAI_BASE_URL"] + "?api-version=1")

    assert_went_well(failing_api())

    assert [asked.body["model"] for asked in model.requests] == ["scripted"] * 3 + ["big"]
    for asked in model.requests:
        assert (asked.body["seed"], asked.http.headers["api-key"]) == (7, "azure-key")
        assert asked.http.path == "/v1/chat/completions?api-version=1"


@pytest.mark.parametrize(
    ("refuses", "complaint", "finally_"),
    [
        (lambda b: "temperature" in b, "'temperature' is not supported", {"max_tokens": 50}),
        (
            lambda b: "max_tokens" in b,
            "Use 'max_completion_tokens' instead of 'max_tokens'",
            {"max_completion_tokens": 50, "temperature": 0},
        ),
        (
            lambda b: b.get("response_format", {}).get("type") == "json_schema",
            "This response_format type is unavailable now",
            {"response_format": {"type": "json_object"}},
        ),
        (lambda b: "response_format" in b, "unknown field: response_format", {}),
        (
            lambda b: b.get("enable_thinking", True),
            "enable_thinking must be set to false for non-streaming calls",
            {"enable_thinking": False},
        ),
    ],
    ids=["temperature", "token cap", "json_schema", "any format", "thinking"],
)
def test_a_refusal_is_learnt_from(failing_api, model, monkeypatch, refuses, complaint, finally_):
    monkeypatch.setenv("OPSAGENT_LLM_TEMPERATURE", "0")
    monkeypatch.setenv("OPSAGENT_LLM_MAX_TOKENS", "50")
    model.always(lambda asked: refusing(400, complaint) if refuses(asked.body) else sound)

    assert_went_well(failing_api())

    [last] = model.asked("summary")
    assert last.body.items() >= finally_.items()
    assert all("JSON" in asked.text for asked in model.requests)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: f"Sure!\n```json\n{text}\n```",
        lambda text: 'Let me try {"tasks": []} first.</think>\n' + text,
        lambda text: [{"type": "text", "text": text}],
    ],
    ids=["fenced", "after thinking", "content parts"],
)
def test_json_is_found_in_its_wrapping(failing_api, model, wrap):
    model.script("planner", lambda asked: message(wrap(json.dumps(sound_plan(asked)))))

    run = failing_api()

    assert_went_well(run)
    assert run.report["repairs"] == []


@pytest.mark.parametrize("bad", [message(None), {"tasks": "all"}], ids=["null", "off schema"])
def test_a_bad_answer_gets_one_repair(failing_api, model, bad):
    model.script("planner", bad, sound_plan)
    assert_went_well(failing_api())
    assert "That is unusable" in model.asked("planner")[1].text

    model.script("planner", bad, bad)
    run = failing_api()
    assert run.report["degraded"]
    assert "The model failed as planner" in run.gaps


@pytest.mark.parametrize(
    "call",
    [
        message(
            tool_calls=[{"function": {"name": "get_error_stats", "arguments": {"service": "api"}}}]
        ),
        message(
            '<tool_call>{"name": "get_error_stats", "arguments": {"service": "api"}}</tool_call>'
        ),
    ],
    ids=["as an object", "as content"],
)
def test_tool_arguments_in_other_shapes(failing_api, model, call):
    model.script("log-agent", call, sound_finding)

    assert_went_well(failing_api())
    asked = model.asked("log-agent")[1]
    assert asked.results == [f"As shown before: {asked.id_of('error lines rose')}"]


def test_malformed_arguments_are_refused_and_reasoning_is_sent_back(
    failing_api, model, three_rounds
):
    call = {"id": "c", "function": {"name": "search_logs", "arguments": '{"service": "ap'}}
    model.script("log-agent", message(tool_calls=[call], reasoning_content="hm"), sound_finding)

    assert_went_well(failing_api())

    *_, turn, result = model.asked("log-agent")[1].body["messages"]
    assert turn["reasoning_content"] == "hm"
    assert turn["tool_calls"][0]["function"]["arguments"] == "{}"
    assert "not a JSON object" in result["content"]


def test_a_rate_limit_is_retried(failing_api, model):
    model.script("planner", refusing(429, "slow down", **{"Retry-After": 0}), sound_plan)

    assert_went_well(failing_api())


@pytest.mark.parametrize(
    ("step", "expected", "requests"),
    [
        (refusing(401, f"Incorrect API key: {KEY}"), "Check OPENAI_API_KEY", 1),
        (refusing(404, "The model does not exist"), "'scripted' in OPSAGENT_MODEL", 1),
        (refusing(400, "Model Not Exist"), "'scripted' in OPSAGENT_MODEL", 1),
        (refusing(429, "quota", **{"Retry-After": 3600}), "rate-limited", 1),
        (refusing(503, "busy", **{"Retry-After": 0}), "or failing", 3),
        (refusing(307, "", Location="/elsewhere"), "answered 307", 2),
        (lambda asked: asked.http.answer(200, "<html>Sign in"), "an HTML page", 1),
        (lambda asked: asked.http.answer(200, "x" * 3_000_000), "did not end", 1),
        ("I like turtles.", "unusable, twice", 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_when_the_model_fails_the_rules_report_comes_out(
    failing_api, model, monkeypatch, step, expected, requests
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model.always(step)

    run, by_rules = failing_api(), failing_api("--no-model").report

    assert (run.code, run.report["degraded"], len(model.requests)) == (0, True, requests)
    assert expected in run.gaps
    assert expected in run.err
    assert KEY not in run.out + run.err
    for field in ("verdict", "summary", "suspects", "evidence", "actions"):
        assert run.report[field] == by_rules[field]


def test_a_dead_server_and_a_missing_key_name_their_settings(failing_api, monkeypatch):
    assert "Set OPENAI_API_KEY, or OPENAI_BASE_URL" in failing_api("--model", "m").gaps

    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{servers.free_port()}/v1")
    assert failing_api("--model", "m").gaps.count("Check OPENAI_BASE_URL") == 1


@pytest.mark.parametrize(
    "stall",
    [
        lambda asked: asked.http.hang(),
        lambda asked: asked.http.drip(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n"),
    ],
    ids=["silence", "drip"],
)
def test_a_slow_model_costs_one_wait_and_frees_its_thread(failing_api, model, monkeypatch, stall):
    assert_went_well(failing_api())  # so that importing the library is not part of the wait
    monkeypatch.setenv("OPSAGENT_LLM_TIMEOUT", "1")
    model.requests.clear()
    model.always(stall)
    before = set(threading.enumerate())

    run = failing_api()

    ours = [t for t in set(threading.enumerate()) - before if t.name.startswith("opsagent")]
    for thread in ours:
        thread.join(20)
    assert not any(thread.is_alive() for thread in ours)
    assert (run.cause, len(model.requests)) == (("api", "errors"), 1)
    assert "No answer came within 1 s" in run.gaps


def test_a_task_that_times_out_while_digging_keeps_what_it_measured(failing_api, model):
    search = calling("search_logs", service="mail", keyword="sent")
    model.script("log-agent", search, lambda asked: asked.http.hang())

    run = failing_api("--timeout", 4)

    assert {task["status"] for task in run.report["tasks"]} == {"ok"}
    assert run.report["degraded"]
    assert run.facts("api", "log-errors")[0]["abnormal"]
    assert run.facts("mail", "log-pattern")[0]["tool"] == "search_logs"


def test_a_run_in_which_only_the_model_failed_can_be_healthy(investigate, telemetry, model):
    model.always(refusing(401, "no"))

    run = investigate("all ok?", *telemetry.service("api").flags(), "--fail-on", "degraded")

    assert (run.code, run.report["verdict"], run.report["degraded"]) == (1, "healthy", True)
