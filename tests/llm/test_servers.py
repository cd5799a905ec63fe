"""Servers that refuse what their real counterparts are reported to refuse."""

import json
from itertools import pairwise

import pytest

from opsagent.domain.events import Context
from opsagent.errors import ModelError, PromptTooLongError
from opsagent.llm.chat import ChatRequest, Prompt, user_message
from opsagent.llm.client import Client
from opsagent.llm.session import Session
from opsagent.settings.loading import load_settings
from opsagent.util.concurrency import Deadline
from tests.llm.test_client import assert_went_well, sound
from tests.support.scripted_model import calling, message, refusing, sound_finding

LOGS = "log-agent"
STATS = calling("get_error_stats", service="api")


def digging(asked):
    """Call one tool as the log agent, and otherwise answer soundly."""
    return STATS if asked.role == LOGS and asked.tools and not asked.results else sound


def roles(asked):
    return [turn["role"] for turn in asked.body["messages"]]


def test_the_assistants_message_goes_back_as_it_came(failing_api, model, three_rounds):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "get_error_stats", "arguments": '{"service": "api"}'},
        "extra_content": {"google": {"thought_signature": "c2lnbmVk"}},
    }
    said = {
        "role": "assistant",
        "content": [{"type": "text", "text": "Let me count them."}],
        "reasoning_content": "",
        "reasoning_details": [{"type": "reasoning.encrypted", "data": "c2VhbGVk"}],
        "tool_calls": [call],
    }
    model.script(LOGS, message(**said, refusal=None), sound_finding)

    assert_went_well(failing_api())

    assert model.asked(LOGS)[1].body["messages"][2] == said


def test_the_closing_request_suits_bedrock_and_mistral(failing_api, model):
    def strict(asked):
        if "tool" in roles(asked) and not asked.tools:
            return refusing(400, "The toolConfig field must be defined when using toolUse blocks.")
        if {("tool", "user"), ("user", "user")} & set(pairwise(roles(asked))):
            return refusing(400, "Unexpected role 'user'")
        return digging

    model.always(strict)

    assert_went_well(failing_api())

    _, closing = model.asked(LOGS)
    assert not closing.tools
    assert closing.results == [f"As shown before: {closing.id_of('error lines rose')}"]


@pytest.mark.parametrize("body", ["{}", '{"reasoning_effort": "high"}'])
def test_tools_are_offered_without_reasoning_where_they_must_be(
    failing_api, model, monkeypatch, body
):
    monkeypatch.setenv("OPSAGENT_LLM_BODY", body)
    no = refusing(400, "Function tools with reasoning_effort are not supported for gpt-5.6")
    model.always(lambda a: no if a.tools and a.body.get("reasoning_effort") != "none" else digging)

    assert_went_well(failing_api())

    assert model.asked(LOGS)[-1].results
    [summary] = model.asked("summary")
    assert summary.body.get("reasoning_effort") == json.loads(body).get("reasoning_effort")


def test_a_refused_history_does_not_cost_the_tools(failing_api, model, three_rounds):
    no = refusing(400, "Function call is missing a thought_signature, required for tools to work")
    model.always(lambda asked: no if "tool" in roles(asked) else digging)

    assert_went_well(failing_api())

    assert model.asked(LOGS)[-1].tools
    assert model.asked(LOGS)[-1].results


def test_lost_tools_are_one_gap_unless_none_were_wanted(failing_api, model, monkeypatch):
    model.always(lambda a: refusing(400, "tiny does not support tools") if a.tools else sound)

    run = failing_api()

    assert run.report["degraded"]
    assert run.report["model"]["conclusion"]
    assert run.gaps.count("refuses tools for scripted") == 1
    monkeypatch.setenv("OPSAGENT_LLM_TOOL_CALLS", "0")
    assert_went_well(failing_api())


def test_a_refused_bound_on_lists_does_not_cost_the_schema(failing_api, model):
    no = refusing(400, "output_format.schema: For 'array' type, 'maxItems' is not supported")
    model.always(lambda asked: no if b"maxItems" in asked.raw else sound)

    assert_went_well(failing_api())

    [summary] = model.asked("summary")
    assert summary.body["response_format"]["type"] == "json_schema"


def new_session():
    return Session(Client(load_settings({}), str), str)


def ask(session, tokens):
    request = ChatRequest(Prompt("planner", "You plan", "1"), [user_message("abc" * tokens)])
    return session.ask(request, Context("task", Deadline(30)), last=True)


@pytest.mark.parametrize(
    ("status", "refusal", "context"),
    [
        (400, "request (20031 tokens) exceeds the available context size (8192 tokens)", 8192),
        (400, "This model's maximum context length is 8192 tokens. You requested 20031.", 8192),
        (400, "prompt is too long: 20031 tokens > 8192 maximum", 8192),
        (400, "The input token count (20031) exceeds the maximum number of tokens (8192).", 8192),
        (400, "Prompt contains 20031 tokens, too large for 8192 maximum context length", 8192),
        (400, "Range of input length should be [1, 8192]", 8192),
        (413, "Request too large on tokens per minute: Limit 8192, Requested 20031", 8192),
        (400, "Input is too long for requested model.", 10_500),
        (400, "The maximum context length is 24000 tokens, and you sent 25000.", 10_500),
    ],
)
def test_the_context_shrinks_for_later_runs_too(model, status, refusal, context):
    model.always(refusing(status, refusal))

    with pytest.raises(PromptTooLongError):
        ask(new_session(), 20_000)

    assert new_session().max_prompt_tokens == pytest.approx(context - 1000, abs=20)


@pytest.mark.parametrize(
    ("step", "tokens"),
    [
        (refusing(429, "Too many tokens, please wait.", **{"Retry-After": 60}), 20_000),
        (refusing(400, "exceeds the available context size (512 tokens)"), 600),
    ],
    ids=["a rate limit", "no room at all"],
)
def test_it_does_not_shrink_where_that_cannot_help(model, step, tokens):
    model.always(step)
    session = new_session()

    with pytest.raises(ModelError):
        session.fitting(lambda: ask(session, tokens))

    assert (session.max_prompt_tokens, len(model.requests)) == (31_000, 1)


def test_a_prompt_that_was_refused_or_cut_is_built_again_at_no_cost(model, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LLM_CALLS", "1")

    def cutting(asked):
        usage = {"prompt_tokens": min(len(asked.text) // 4, 4096)}
        asked.http.answer(200, {"choices": [{"message": {"content": "ok"}}], "usage": usage})

    model.script("planner", refusing(400, "context length exceeded"), cutting, cutting)
    session = new_session()

    assert session.fitting(lambda: ask(session, session.max_prompt_tokens - 50)).text == "ok"
    assert session.max_prompt_tokens == 3096


def test_a_prompt_that_cannot_be_made_shorter_is_given_up(model):
    model.always(refusing(400, "The maximum context length is 4096 tokens."))
    session = new_session()

    with pytest.raises(PromptTooLongError, match="does not fit in 4,096 tokens"):
        session.fitting(lambda: ask(session, 5000))
