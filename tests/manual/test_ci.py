import subprocess
import time

import pytest
import yaml

from tests.support import servers
from tests.support.exposition import requests_served
from tests.support.manual import examples, in_a_shell

[WORKFLOW] = examples("ci.md", "yaml")
[COMMAND] = examples("ci.md", "sh")


def test_the_workflow_passes_actionlint():
    def complaints(workflow):
        words = [servers.required("actionlint"), "-"]
        done = subprocess.run(words, input=workflow, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert complaints(WORKFLOW) == (0, "")
    assert complaints(WORKFLOW.replace("runs-on", "run-on"))[0] == 1


@pytest.mark.parametrize(
    ("failing_for", "code", "verdict"), [(0, 0, "healthy"), (240, 1, "incident")]
)
def test_the_gate_writes_the_summary_and_fails_on_harm(home, tmp_path, failing_for, code, verdict):
    step = yaml.safe_load(WORKFLOW)["jobs"]["deploy"]["steps"][-1]
    summary = home / "summary.md"
    now = int(time.time())
    versions = "".join(
        f'checkout_build_info{{job="checkout",version="{1 + (then > now - 600)}"}} 1 {then}\n'
        for then in range(now - 7200, now + 1, 15)
    )
    texts = [versions + requests_served("checkout", now, failing_for)]
    with servers.prometheus(tmp_path, texts) as url:
        given = dict.fromkeys(step["env"], "") | {"OPSAGENT_PROMETHEUS_URL": url}
        gate = in_a_shell(step["run"], GITHUB_STEP_SUMMARY=str(summary), **given)
        plain = in_a_shell(COMMAND, **given)

    assert (gate.returncode, plain.returncode) == (code, code), gate.stderr + plain.stdout
    assert verdict in summary.read_text().lower().splitlines()[0]


def test_the_gate_fails_where_it_cannot_look():
    dead = f"http://127.0.0.1:{servers.free_port()}"

    assert in_a_shell(COMMAND, OPSAGENT_PROMETHEUS_URL=dead).returncode == 3
