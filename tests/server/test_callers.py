import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from opsagent.server.routes import MAX_CALLERS, WORKERS
from opsagent.util.units import MINUTE
from tests.support.notifying import ASK, INVESTIGATE, WEBHOOK, notification
from tests.support.plugins import plugin_file
from tests.support.served import served
from tests.support.stand_ins import serving
from tests.support.telemetry import ONSET

AT = str(int(ONSET))


def call(server, route=INVESTIGATE, **more):
    connection = http.client.HTTPConnection(server.removeprefix("http://"), timeout=120)
    connection.request("POST", route, json.dumps({"question": "why is api failing?", **more}))
    return closing(connection)


def timeless(value):
    if isinstance(value, dict):
        return {k: timeless(v) for k, v in value.items() if k not in ("seconds", "trace_id")}
    return list(map(timeless, value)) if isinstance(value, list) else value


def test_the_answers_are_those_of_the_commands(files, investigate, ask_it):
    printed = investigate("what broke?", *files, "--at", AT, "--service", "api", "--no-save").report
    told = ask_it("what is mail's error rate?", *files).report
    with served(*files) as server:
        body = {"question": "what broke?", "at": AT, "services": ["api"]}
        report = server.post(INVESTIGATE, body).json()
        answer = server.post(ASK, {"question": "what is mail's error rate?"}).json()

        assert f"{report['id']} (investigate" in server.log()
    for one in (report, printed):
        one["tasks"] = [(task["agent"], task["status"]) for task in one["tasks"]]
    assert timeless(report | {"id": None}) == timeless(printed)
    assert timeless(answer) == timeless(told)
    assert (answer["route"], answer["hops"]) == (["query"], 1)


def test_twenty_callers_each_get_their_own_answer(telemetry):
    names = [f"shop{letter}" for letter in "abcdefghijklmnopqrst"]
    kinds = dict.fromkeys(names[::6], "errors") | dict.fromkeys(names[3::6], "latency")
    faults = {"errors": {"error_ratio": 0.2}, "latency": {"latency_p99_seconds": 3}, None: {}}
    for minute, name in enumerate(names):
        # Apart in time and in the call graph, or they would be taken to share a cause.
        telemetry.call(name, f"store{minute}")
        telemetry.service(name, since=minute * MINUTE, **faults[kinds.get(name)])

    def investigate(name):
        body = {"question": f"is {name} failing?", "services": [name], "at": AT}
        return server.post(INVESTIGATE, body).json()

    def converse(name):
        server.post(ASK, {"question": f"use {name} from now on", "conversation": name})
        return server.post(ASK, {"question": "what is the p99?", "conversation": name}).json()

    with served(*telemetry.flags()[:2]) as server, ThreadPoolExecutor(20) as pool:
        reports, answers = list(pool.map(investigate, names)), list(pool.map(converse, names))
        stored = {one["id"]: one for one in server.reports()}

    for name, report, answer in zip(names, reports, answers, strict=True):
        assert (report["question"], report["scope"]["services"]) == (f"is {name} failing?", [name])
        blamed = [(one["service"], one["kind"]) for one in report["suspects"][:1]]
        assert blamed == ([(name, kinds[name])] if name in kinds else [])
        assert report["verdict"] == ("incident" if blamed else "healthy")
        assert stored[report["id"]] == report
        assert [other for other in names if other in answer["answer"]] == [name]


def test_a_full_house_refuses_more_and_is_freed_by_hanging_up(files, brake):
    with served(*files, *brake.flags) as server:
        with ExitStack() as callers:
            for number in range(MAX_CALLERS):
                more = {"route": ASK, "conversation": "left"} if number % 2 else {}
                callers.enter_context(call(server, **more))
            server.until(lambda: server.metric("opsagent_callers") == MAX_CALLERS)
            server.until(lambda: brake.runs == WORKERS)
            refused = server.post(ASK, {"question": "hello"})

            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "10")
            assert server.get("/healthz").json() == {"status": "ok"}
            assert server.get("/").ok
            assert server.post(WEBHOOK, notification()).status_code == 202
        server.until(lambda: server.metric("opsagent_callers") == 0)
        brief = server.post(ASK, {"question": "get me a human", "conversation": "left"}).json()
        brake.release()

        assert "why is api failing" not in brief["answer"]
        assert len(server.reports(1)) == 1


def test_sigterm_answers_those_who_wait(files, brake):
    with served(*files, *brake.flags) as server, call(server) as waiting:
        server.until(lambda: brake.runs)
        server.process.terminate()

        assert waiting.getresponse().status == 503
        assert server.process.wait(60) == 0
        assert server.log().endswith("Stopped.\n")


def test_a_pipe_and_a_plugin_are_read_once(home, files):
    plugin = plugin_file(home, top="print('loading')")
    with (
        (files[1] / "metrics.csv").open() as piped,
        served("--from", "-", "--plugin", plugin, stdin=piped) as server,
    ):
        plugin.unlink()
        for _ in range(2):
            report = server.post(INVESTIGATE, {"question": "what broke?", "at": AT}).json()
            assert report["suspects"][0]["service"] == "api"
            assert "my-agent" in [task["agent"] for task in report["tasks"]]
        assert server.log().count("loading") == 1


def test_each_run_reads_the_sources_token_anew(home):
    def respond(request):
        seen.add(request.headers["Authorization"])
        request.answer(401, "no")

    seen, token = set(), home / "token"
    token.write_text("first-token")
    with (
        serving(respond) as url,
        served("--prometheus", url, OPSAGENT_PROMETHEUS_TOKEN_FILE=token) as server,
    ):
        server.until(lambda: "did not list its services" in server.log())
        token.write_text("second-token")
        report = server.post(INVESTIGATE, {"question": "what broke?"}).json()
        token.unlink()
        refused = server.post(INVESTIGATE, {"question": "what broke?"})

    assert seen == {"Bearer first-token", "Bearer second-token"}
    assert (report["degraded"], report["has_data"]) == (True, False)
    assert refused.status_code == 503
    assert "token_file" in refused.json()["fix"]
