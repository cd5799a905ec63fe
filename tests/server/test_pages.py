import json
import re
import subprocess

from typer.testing import CliRunner

from opsagent.app.history import save_report
from opsagent.app.options import RunOptions
from opsagent.app.runtime import Runtime
from opsagent.cli.main import app
from opsagent.domain.report import Report
from opsagent.render.html import CONTENT_SECURITY_POLICY
from opsagent.server.routes import PAGE_SIZE
from tests.support import servers
from tests.support.notifying import ASK, INVESTIGATE, WEBHOOK, notification
from tests.support.served import ROOT, served
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION


def history(*words):
    return CliRunner().invoke(app, ["history", *words]).stdout


def test_the_context_s_reports_are_served_by_the_page(home, files, failing_api):
    (home / "config.toml").write_text("[contexts.other]")
    foreign = failing_api("--context", "other").report["id"]
    report, runtime = (
        Report.model_validate(failing_api("--no-save").report),
        Runtime(RunOptions(save=True)),
    )
    ids = [save_report(report, runtime).id for _ in range(PAGE_SIZE + 2)][::-1]
    history("resolve", ids[0], "--fix", "rolled back")
    with served(*files) as server:
        index, first = server.get("/"), server.get("/api/ops/reports").json()
        older = server.get(f"/?before={first['older']}")
        second = server.get("/api/ops/reports", params={"before": first["older"]}).json()
        page = server.get(f"/reports/{ids[0]}.html")

        assert server.get(f"/reports/{ids[0]}.json").text == history("export", ids[0])
        assert server.get(f"/reports/{foreign}.json").status_code == 404
        assert server.get(f"/reports/{foreign}.html").status_code == 404
    listed = json.loads(history("list", "--limit", "0", "--format", "json"))["reports"]
    assert (first["reports"] + second["reports"], second["older"]) == (listed, None)
    linked = [re.findall(r'href="reports/([^"]+)\.html"', one.text) for one in (index, older)]
    assert [list(dict.fromkeys(one)) for one in linked] == [ids[:PAGE_SIZE], ids[PAGE_SIZE:]]
    assert ids[0] in page.text
    for one in (index, page):
        assert one.headers["Content-Type"] == "text/html; charset=utf-8"
        assert one.headers["Content-Security-Policy"] == CONTENT_SECURITY_POLICY


def test_the_demo_keeps_its_reports_apart(files, failing_api):
    real = failing_api().report["id"]
    with served("--demo", *DEMO_FLAGS) as server:
        report = server.post(INVESTIGATE, {"question": DEMO_QUESTION}).json()
        asked = server.post(ASK, {"question": DEMO_QUESTION}).json()["parts"][0]["report"]
    with served("--demo", *DEMO_FLAGS) as server:
        assert server.reports() == [asked, report]
        assert server.get(f"/reports/{real}.json").status_code == 404

    assert (report["id"], report["suspects"][0]["service"]) == ("DEMO-20260311-01", "order-service")
    kept = json.loads(history("list", "--all-contexts", "--format", "json"))["reports"]
    assert [one["id"] for one in kept] == [real]


def fits(value, schema, named):
    """As much of JSON Schema as the document uses for structure."""
    if "$ref" in schema:
        return fits(value, named[schema["$ref"].rpartition("/")[2]], named)
    if "anyOf" in schema:
        return any(fits(value, one, named) for one in schema["anyOf"])
    kinds = {"object": dict, "array": list, "string": str, "boolean": bool, "null": type(None)}
    if not isinstance(value, kinds.get(schema["type"], int | float)):
        return False
    if isinstance(value, list):
        shapes = schema.get("prefixItems") or [schema["items"]] * len(value)
        return all(fits(*pair, named) for pair in zip(value, shapes, strict=True))
    if isinstance(value, dict):
        known, other = schema.get("properties", {}), schema.get("additionalProperties")
        return set(schema.get("required", ())) <= set(value) and all(
            (shape := known.get(key, other)) and fits(inner, shape, named)
            for key, inner in value.items()
        )
    return value in schema.get("enum", [value])


def test_the_schema_and_the_manual_describe_the_real_responses(files):
    manual = (ROOT / "docs" / "reference" / "server.md").read_text("utf-8")
    with served(*files) as server:
        schema = server.get("/openapi.json").json()
        report = server.post(INVESTIGATE, {"question": "what broke?"})
        answers = [
            (INVESTIGATE, "200", report),
            (INVESTIGATE, "4XX", server.post(INVESTIGATE, {})),
            (ASK, "200", server.post(ASK, {"question": "what is api's p99?"})),
            (WEBHOOK, "202", server.post(WEBHOOK, notification())),
            ("/api/ops/reports", "200", server.get("/api/ops/reports")),
            ("/reports/{id}.json", "200", server.get(f"/reports/{report.json()['id']}.json")),
            ("/reports/{id}.html", "4XX", server.get("/reports/none.html")),
            ("/healthz", "200", server.get("/healthz")),
        ]
        made = server.metric(
            'opsagent_investigations_total{trigger="investigate",verdict="incident"}'
        )
        metrics = server.get("/metrics").text

    for path, status, answer in answers:
        (operation,) = schema["paths"][path].values()
        shape = operation["responses"][status]["content"]["application/json"]["schema"]
        assert fits(answer.json(), shape, schema["components"]["schemas"]), path
        assert not fits({"other": 1}, shape, schema["components"]["schemas"])
    assert made == 1
    names = [*schema["paths"], *re.findall(r"# TYPE (opsagent_\w+)", metrics)]
    assert [name for name in names if name.replace("{id}", "ID") not in manual] == []
    check = [servers.required("promtool"), "check", "metrics"]
    assert subprocess.run(check, input=metrics, text=True).returncode == 0
