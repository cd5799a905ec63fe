"""A kind of cause takes one entry in causes.toml and one heading in the docs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opsagent
from opsagent.domain.causes import parse_causes
from opsagent.domain.diagnosis import Kind
from opsagent_kubernetes.sweep import advice

PAGE = (Path(__file__).parents[2] / "docs/reference/causes.md").read_text("utf-8")
[CLOCK] = re.findall(r"(?s)```toml\n(.*?)```", PAGE)
THROTTLED = """
[throttled]
subtypes = ["throttling"]
happened = "{service} was held back"
now = "Raise the quota of {service}."
next = "Find what changed at {onset}."
later = "Alert on the quota."
"""


@pytest.fixture
def run_python(tmp_path):
    """Run Python on a copy of the package whose only change is two more entries."""
    copy = shutil.copytree(Path(opsagent.__file__).parent, tmp_path / "copy/opsagent")
    with (copy / "domain/causes.toml").open("a", encoding="utf-8") as file:
        file.write(f"\n{CLOCK}{THROTTLED}")
    env = os.environ | {"PYTHONPATH": str(copy.parent)}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def run_command(run_python):
    return lambda *arguments: run_python("-m", "opsagent", *arguments, "--format", "json")


def test_a_new_kind_is_found_in_logs_and_reaches_history_and_eval(run_command, telemetry):
    telemetry.service("api", error_ratio=0.2).log("api", "INFO ok", 5)
    telemetry.log("api", "ERROR clock skew detected", 30, since=0)

    report = run_command("investigate", "what broke?", *telemetry.flags())

    assert report["suspects"][0]["kind"] == "clock"
    assert "The clock of api drifted at 12:00" in report["summary"]
    assert report["actions"][0]["text"] == "Check the time service on the hosts of api."
    assert '"kind": "clock"' in json.dumps(run_command("history", "list"))
    answer = {"root_cause_service": "api", "fault": "clock", "ask_at": telemetry.onset}
    (telemetry.folder / "case.json").write_text(json.dumps(answer))
    assert run_command("eval", telemetry.folder)["cases"][0]["kind_right"]


def test_a_new_kind_is_found_from_a_metric(run_command, telemetry):
    telemetry.service("api", latency_p99_seconds=1).metric("api", "cpu_throttled_ratio", 0.01, 0.6)

    report = run_command("investigate", "what broke?", *telemetry.flags())

    assert report["suspects"][0]["kind"] == "throttled"
    assert report["actions"][0]["text"] == "Raise the quota of api."


def test_new_kinds_are_in_the_schema_before_the_symptoms(run_python):
    schema = run_python(
        "-c",
        "import json; from opsagent.domain.report import Report;"
        "print(json.dumps(Report.model_json_schema()))",
    )

    kinds = schema["$defs"]["Suspect"]["properties"]["kind"]["anyOf"][0]["enum"]
    assert kinds == [*list(Kind)[:-3], "clock", "throttled", *list(Kind)[-3:]]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [("logs =", "lgos =", "lgos"), ("now =", "#", "lacks now"), ("logs =", "surge =", "surge")],
)
def test_a_mistake_is_reported_with_its_entry(old, new, problem):
    with pytest.raises(ValueError, match=rf"\[clock].*{problem}"):
        parse_causes(CLOCK.replace(old, new))


def test_no_two_kinds_claim_the_same_signal_or_subtype():
    claimed = [name for kind in Kind for name in (*kind.cause.signals, *kind.cause.subtypes)]

    assert len(claimed) == len(set(claimed))


def test_the_members_declared_for_mypy_exist():
    assert Kind.__annotations__.keys() <= Kind.__members__.keys()


def test_every_kind_has_a_heading_in_the_docs():
    of_clusters = {texts["kind"] for texts in advice().values()} - {"{kind}"}

    assert sorted(re.findall(r"(?m)^### `(.+)`$", PAGE)) == sorted({*Kind, *of_clusters})
