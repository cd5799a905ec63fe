"""Compares the size of each role's request on the demo with that of one agent given everything."""

import json
import time
from zoneinfo import ZoneInfo

from opsagent.agents.registry import load_plugins
from opsagent.app.runtime import build_supervisor, demo_sources
from opsagent.domain.events import Context
from opsagent.llm import transport
from opsagent.llm.chat import Json, estimated_tokens
from opsagent.masking import Masker
from opsagent.settings.schema import Settings
from opsagent.supervisor.scope import Request
from opsagent.util.concurrency import Deadline

QUESTION = "why was order-service slow last night at 22:00?"
WORKERS = ("log", "metric", "change", "trace")
FOLLOWED_UP = ("log", "metric")  # those with the largest requests
ROLES = {"You plan": "planner"} | {f"You are the {name}": f"{name}-agent" for name in WORKERS}


def answer(role: str, request: Json) -> Json:
    """Answer as a thorough model: it plans every task that it may, and each calls its tools."""
    if role == "planner":
        task = "Find what changed in order-service and in what it calls around 22:00."
        tasks = [{"agent": f"{name}-agent", "instruction": task} for name in FOLLOWED_UP]
        return {"content": json.dumps({"tasks": tasks})}
    if request.get("tools") and len(request["messages"]) == 2:
        arguments = json.dumps({"service": "order-service"})
        names = [
            tool["function"]["name"]
            for tool in request["tools"]
            if tool["function"]["parameters"].get("required") == ["service"]
        ]
        calls = [{"name": name, "arguments": arguments} for name in names[:4]]
        return {"tool_calls": [{"id": c["name"], "type": "function", "function": c} for c in calls]}
    lines = request["messages"][1]["content"].partition("Evidence:\n")[2].splitlines()
    facts = [line.split(" ", 3) for line in lines if line.startswith("E")][:3]
    statements = [
        {"text": f"In {service}, {text}.", "evidence": [id_]} for id_, service, _, text in facts
    ]
    return {"content": json.dumps({"saw": statements, "conclusion": statements[0]})}


def size(request: object) -> int:
    return len(json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode())


def main() -> None:
    requests: dict[str, Json] = {}

    def post(url, key, headers, request, deadline):
        system = request["messages"][0]["content"]
        role = next((name for start, name in ROLES.items() if system.startswith(start)), "summary")
        requests[f"{role}, with its results" if role in requests else role] = request
        message = answer(role, request)
        return transport.RawResponse(200, json.dumps({"choices": [{"message": message}]}).encode())

    transport.post = post
    now, zone = time.time(), ZoneInfo("UTC")
    settings, plugins = Settings(model="none", openai_api_key="none"), load_plugins()
    sources = demo_sources(now, zone, plugins)
    supervisor = build_supervisor(settings, sources, Masker(), plugins)
    span = supervisor.investigate(Request(QUESTION, now, zone)).scope.with_baseline

    workers = [request for role, request in requests.items() if role.endswith("-agent")]
    # Each paragraph and line once, however many roles have it.
    lines = (
        line
        for request in requests.values()
        for message in request["messages"]
        for line in message["content"].splitlines()
    )
    tools = [tool for request in workers for tool in request["tools"]]
    one_agent = ["\n".join(dict.fromkeys(lines)), tools]
    overview = sources.metrics.overview(span, Context("benchmark", Deadline(60)))
    samples = [[row.service, row.measure, row.values.round(3).tolist()] for row in overview]
    raw = [samples, [line.text for line in sources.logs.lines(span)]]
    rows = requests | {
        "all requests": list(requests.values()),
        "one agent, all prompts, tools and digests": one_agent,
        "one agent, with the raw data too": [one_agent, raw],
    }
    for name, request in rows.items():
        print(f"{name:42} {size(request) / 1000:8.1f} KB {estimated_tokens(request):8,} tokens")


if __name__ == "__main__":
    main()
