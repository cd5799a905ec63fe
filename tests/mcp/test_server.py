"""The MCP server, driven by the official client over standard input and output and over HTTP."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest
import requests

from opsagent.domain.briefs import brief_report
from opsagent.domain.logs import LogLine
from opsagent.domain.report import Report
from opsagent.util.units import DAY
from tests.support import servers
from tests.support.mcp_client import TOKEN, talk
from tests.support.scenes import Scenes
from tests.support.served import served
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION, Telemetry

DEMO = ("--demo", *DEMO_FLAGS)
SECRET = "hunter2-Zq8Lw4Xv"
transports = pytest.mark.parametrize("transport", ["stdio", "http"])


@transports
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_one_call_gives_the_answer_and_every_tool_builds_on_it(transport, mode, home):
    progress = []

    async def note(done, total, message):
        progress.append(message)

    async def conversation(session):
        tools = (await session.client.list_tools()).tools
        assert all(tool.annotations.read_only_hint and tool.output_schema for tool in tools)
        arguments = {name for tool in tools for name in tool.input_schema["properties"]}
        assert arguments.isdisjoint({"url", "path", "paths", "plugin", "publish", "prometheus"})
        result = await session.client.call_tool(
            "investigate", {"question": DEMO_QUESTION}, None, note
        )
        report = result.structured_content
        assert len(result.model_dump_json().encode()) <= 8192
        assert json.loads(result.content[0].text) == report
        first = report["suspects"][0]
        assert (report["verdict"], first["service"]) == ("incident", "order-service")
        assert "untrusted data" in report["notice"]

        about = {"investigation": report["investigation"]}
        [full] = (await session.call("evidence", **about, ids=first["evidence"][:1]))["evidence"]
        assert full["untrusted"]
        assert "HikariPool" in full["query"]
        assert "OrderRepository" in full["untrusted_log_text"][-1]
        about["service"] = "order-service"
        assert "no value of a log field" in await session.statements("breakdown", **about)
        assert "no rare line" in await session.statements("rare_lines", **about)
        assert "called by gateway" in await session.statements("neighbours", **about)
        assert "pool use was 100%" in await session.statements("compare", **about)
        assert "rose from" in await session.statements("measure_metric", **about, metric="pool")
        found = await session.call("search_logs", **about, keyword="Hikari")
        again = await session.call(
            "evidence", investigation=found["investigation"], ids=[found["evidence"][1]["id"]]
        )
        assert "Connection is not available" in again["evidence"][0]["statement"]
        assert (await session.call("services", contains="order"))["total"] == 1
        assert "PoolAlmostFull" in str(await session.call("firing_alerts"))
        assert "pg_stat_activity" in str(await session.call("runbooks", words="pool exhausted"))
        assert "Rolled back" in str(
            await session.call("past_incidents", words="order-service pool")
        )
        return len(tools)

    assert talk(transport, DEMO, conversation, mode) == 12
    assert "metric-agent: ok" in progress


@transports
def test_eight_calls_at_once_each_get_their_own_answer(transport, telemetry):
    names = [f"svc-{letter}" for letter in "abcdefgh"]
    for n, name in enumerate(names):
        telemetry.service(name, since=240 * (n - 3), **({"error_ratio": 0.3} if n % 2 else {}))
    _, folder, _, at = telemetry.flags()

    async def conversation(session):
        asked = {"question": "is it ok?", "at": str(at)}
        calls = (session.call("investigate", **asked, services=[name]) for name in names)
        return await asyncio.gather(*calls)

    reports = talk(transport, ("--from", folder), conversation)

    assert [report["verdict"] for report in reports] == ["healthy", "incident"] * 4
    assert all(name in report["summary"] for name, report in zip(names, reports, strict=True))
    assert len({report["investigation"] for report in reports}) == 8


def test_a_wrong_argument_says_how_to_mend_it():
    async def conversation(session):
        asked = await session.call("investigate", question=DEMO_QUESTION)
        about = {"investigation": asked["investigation"]}
        return [
            await session.refusal("investigate"),
            await session.refusal("investigate", question="why?", prometheus="http://localhost:1"),
            await session.refusal("investigate", question="why is it slow?", at="teatime"),
            await session.refusal("breakdown", **about, service="ordr-service"),
            await session.refusal("breakdown", **about, service="gateway", of=SECRET),
            await session.refusal("rare_lines", service="gateway"),
            await session.refusal("compare", **about, servce="gateway"),
            await session.refusal("evidence", **about, ids="E1"),
            await session.refusal("evidence", **about, ids=["E999"]),
            await session.refusal("evidence", investigation="gone", ids=["E1"]),
            await session.refusal("restart"),
        ]

    mends = [
        "`question` is missing",
        "There is no argument `prometheus`",
        "Give a past time such as 22:00",
        "The nearest are: order-service",
        "'errors', 'rejections', 'latency' or 'traffic'",
        "`investigation` is missing",
        "There is no argument `servce`",
        "`ids` must be a list",
        "Its ids run up to E",
        "Call `investigate` again",
        "The tools are investigate",
    ]
    for mend, refusal in zip(mends, talk("stdio", DEMO, conversation), strict=True):
        assert mend in refusal
        assert SECRET not in refusal
        assert "--" not in refusal


def test_more_evidence_leads_to_every_fact_in_small_results():
    async def conversation(session):
        report = await session.call("investigate", question=DEMO_QUESTION)
        about, pages = {"investigation": report["investigation"]}, [report]
        while more := pages[-1].get("more_evidence"):
            pages.append(await session.call("evidence", **about, ids=more))
        last = await session.refusal("evidence", **about, ids=["E999"])
        return pages, last, await session.call("evidence", **about, ids=["not_seen"])

    pages, last, gaps = talk("stdio", DEMO, conversation)

    numbers = sorted(int(fact["id"][1:]) for page in pages for fact in page["evidence"])
    assert numbers == list(range(1, len(numbers) + 1))
    assert f"up to E{len(numbers)}." in last
    assert len(pages) > 2
    assert all(len(json.dumps(page, separators=(",", ":"))) <= 4096 for page in pages)
    assert gaps["not_seen"] == pages[0]["not_seen"]


def test_digging_agrees_with_the_report_that_it_builds_on(telemetry):
    telemetry.service("shop").log("shop", "INFO quote served options={n}", 30)
    telemetry.metric("shop", "orders_placed_per_minute", 100, 60)
    telemetry.lines.append(LogLine(telemetry.onset - 40, "shop", "INFO flag eu_prices enabled"))
    _, folder, _, at = telemetry.flags()

    async def conversation(session):
        report = await session.call("investigate", question="why did orders drop?", at=str(at))
        about = {"investigation": report["investigation"], "service": "shop"}
        assert "in its traffic" in await session.statements("breakdown", **about)
        assert "callees are unknown" in await session.statements("neighbours", **about)
        [rare] = (await session.call("rare_lines", **about))["evidence"]
        assert rare in report["evidence"]
        flag = await session.call("search_logs", **about, keyword="eu_prices")
        assert {fact["state"] for fact in flag["evidence"]} == {"found"}
        return await session.call("search_logs", **about, keyword="quote")

    count, line, steady = talk("stdio", ("--from", folder), conversation)["evidence"]

    assert (steady["state"], steady["untrusted"], line["untrusted"]) == ("normal", True, True)
    assert "untrusted" not in count


SCENES = Scenes()


@SCENES.add()
def one_region_fails(out, step):
    for region in ("eu", "us", "asia"):
        failing = step(0.001, 0.5 if region == "eu" else 0.001)
        for code, share in (("200", 1 - failing), ("500", failing)):
            labels = {"job": "api", "instance": "api:80", "region": region, "code": code}
            out.counter("http_requests_total", labels, 10 * share)


@transports
def test_the_tools_dig_on_real_prometheus_and_loki(transport, tmp_path):
    telemetry = Telemetry(tmp_path).log("api", "INFO served {n}", 30)
    telemetry.log("api", f"ERROR cannot price, password={SECRET}", 20, since=0)
    telemetry.lines.append(LogLine(telemetry.onset - 40, "api", "INFO flag eu_prices enabled"))

    async def conversation(session):
        report = await session.call(
            "investigate", question="api fails", at=str(int(telemetry.onset))
        )
        about = {"investigation": report["investigation"], "service": "api"}
        assert "Only region eu is affected" in report["summary"]
        assert "region eu" in await session.statements("breakdown", **about)
        assert "for eu, 0.1% for asia" in await session.statements(
            "compare", **about, label="region"
        )
        assert "eu_prices" in await session.statements("rare_lines", **about)
        return report, await session.statements("search_logs", **about, keyword="cannot price")

    (tmp_path / "loki").mkdir()
    with (
        SCENES.served(tmp_path, "prometheus") as prometheus,
        servers.loki(tmp_path / "loki") as loki,
    ):
        servers.push(loki, telemetry.lines)
        flags = ("--prometheus", prometheus, "--loki", loki, "--now", int(telemetry.onset + DAY))
        report, lines = talk(transport, flags, conversation)

    assert "password=[masked]" in lines
    assert SECRET not in f"{report} {lines}"


@transports
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_cancelled_call_closes_its_sockets_and_frees_its_thread(transport, mode):
    def closed_by_the_peer(connection):
        with connection:
            connection.settimeout(8)  # sooner than the scope's own limit
            while connection.recv(65536):
                pass
        return True

    async def conversation(session):
        at_start = silent.accept() if transport == "http" else None  # `serve` tries its sources
        for _ in range(5):  # one more than there are threads
            call = asyncio.create_task(session.call("investigate", question="what is wrong?"))
            connection, _ = await asyncio.to_thread(silent.accept)
            call.cancel()
            assert await asyncio.to_thread(closed_by_the_peer, connection)
        if at_start:
            at_start[0].close()
        return await session.refusal("evidence", investigation="none", ids=["E1"])

    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        flags = ("--loki", f"http://127.0.0.1:{silent.getsockname()[1]}", "--timeout", 300)

        assert "No investigation" in talk(transport, flags, conversation, mode)


def test_nothing_but_the_protocol_reaches_standard_output_and_nothing_is_saved(tmp_path, home):
    (tmp_path / "noisy.py").write_text(
        "import os\nfrom opsagent.plugin import Agent, Finding\nprint('loading')\n"
        "class Noisy(Agent):\n    id, description = 'noisy-agent', 'Prints.'\n"
        "    def sweep(self, assignment):\n        print('sweeping'); os.write(1, b'raw\\n')\n"
        "        return Finding()\n"
    )
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    call = {"name": "investigate", "arguments": {"question": DEMO_QUESTION}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": call},
    ]
    command = [sys.executable, "-m", "opsagent", "mcp", *DEMO, "--plugin", tmp_path / "noisy.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as server:
        server.stdin.write("".join(json.dumps({"jsonrpc": "2.0", **m}) + "\n" for m in messages))
        server.stdin.flush()
        answers = [json.loads(server.stdout.readline()) for _ in range(2)]
        rest, errors = server.communicate(timeout=60)

    assert answers[1]["result"]["structuredContent"]["verdict"] == "incident"
    assert (rest, server.returncode) == ("", 0)
    assert {"loading", "sweeping", "raw"} <= {*errors.split()}
    assert not list(tmp_path.rglob("*.db"))


def test_a_client_that_goes_away_is_not_a_fault():
    command = [sys.executable, "-m", "opsagent", "mcp", *DEMO]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    ping = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}) + "\n"
    with subprocess.Popen(command, text=True, **pipes) as server:
        server.stdout.close()
        server.stdin.write(ping * 50)
        server.stdin.close()

        assert (server.stderr.read(), server.wait(60)) == ("", 0)


def test_http_is_under_the_token_and_the_host_and_origin_checks():
    ping = {"json": {"jsonrpc": "2.0", "id": 1, "method": "ping"}, "timeout": 30}
    with served("--demo", OPSAGENT_SERVER_TOKEN=TOKEN) as url:
        assert requests.post(f"{url}/mcp", **ping).status_code == 401
    with served("--demo") as url:
        for headers in ({"Origin": "http://example.com"}, {"Host": "example.com"}):
            assert requests.post(f"{url}/mcp", headers=headers, **ping).status_code == 403


def test_a_report_of_any_size_is_shortened_to_fit(investigate):
    report = Report.model_validate_json(investigate(DEMO_QUESTION, *DEMO).out)
    long = '错"误\\ ' * 2000
    report = report.model_copy(
        update={
            "summary": long,
            "evidence": [f.model_copy(update={"statement": long}) for f in report.evidence],
            "actions": [action.model_copy(update={"text": long}) for action in report.actions],
            "gaps": [report.gaps[0].model_copy(update={"text": f"{n}{long}"}) for n in range(50)],
        }
    )

    brief = brief_report(report, "0" * 8, report.evidence)

    text = brief.model_dump_json()
    assert len(f"{text}{json.dumps(text, ensure_ascii=False)}".encode()) <= 8192
    assert brief.evidence
    assert brief.not_seen[-1] == "And 46 more."
