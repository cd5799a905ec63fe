import json
import os
import sys
import threading
from dataclasses import dataclass

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.llm.client import LEARNT_CONTEXT_TOKENS
from tests.support import servers
from tests.support.scripted_model import ScriptedModel
from tests.support.stand_ins import serving
from tests.support.telemetry import Telemetry

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

PROGRAMS = (
    *("prometheus", "promtool", "victoria-metrics", "prometheus-alertmanager"),
    *("logcli", "jaeger-all-in-one", "otel-tui", "actionlint", "chromium"),
    *("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl"),
    *(f"prometheus-{name}-exporter" for name in ("postgres", "redis", "nginx", "node", "blackbox")),
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Skip servers, subprocesses, slow tests.")
    parser.addoption("--record-loki", action="store_true", help="Record real Loki's answers anew.")
    parser.addoption("--promise", action="store_true", help="Add new names to the interface.")
    parser.addoption("--gguf", help="Also test with this model file, on a real llama-server.")
    parser.addoption("--seeds", type=int, help="Run each scenario this often in every setting.")


def pytest_configure(config):
    if config.getoption("--record-loki") and not servers.find("loki"):
        raise pytest.UsageError("--record-loki needs a real loki on PATH")


@pytest.fixture(scope="session", autouse=True)
def _without_servers_if_quick(request):
    """Skips a test at the moment that it would listen on a port or start a program."""
    active = request.config.getoption("--quick")

    def skip(event, _):
        starts = event in ("socket.bind", "subprocess.Popen")
        if starts and active and threading.current_thread() is threading.main_thread():
            pytest.skip("--quick starts no server or subprocess")

    if active:
        sys.addaudithook(skip)
    yield
    active = False  # a hook cannot be removed


def pytest_runtest_setup(item):
    if item.config.getoption("--quick") and item.get_closest_marker("slow"):
        pytest.skip("--quick leaves out slow tests")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--quick"):
        terminalreporter.write_sep("-", "only the quick tests ran: `make test` runs all")
        return
    if missing := [name for name in PROGRAMS if not servers.find(name)]:
        text = f"NOT TESTED: everything that needs {', '.join(missing)}"
        terminalreporter.write_sep("!", text, red=True, bold=True)
    if not servers.find("loki"):
        terminalreporter.write_sep("-", "no loki on PATH: tested on its recorded answers only")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the developer's settings."""
    for name in os.environ:
        if name.startswith(("OPSAGENT_", "OPENAI_", "OTEL_", "TRACEPARENT")) or name in (
            "COLUMNS",
            "FORCE_COLOR",
            "KUBERNETES_SERVICE_HOST",
            "NO_COLOR",
        ):
            monkeypatch.delenv(name)
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("OPSAGENT_HOME", str(folder))
    monkeypatch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
    monkeypatch.setenv("TZ", "UTC")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(folder)
    return folder


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def cause(self):
        first = self.report["suspects"][0]
        return first["service"], first["kind"]

    @property
    def gaps(self):
        return "\n".join(gap["text"] for gap in self.report["gaps"])

    def facts(self, service, signal):
        evidence = self.report["evidence"]
        return [f for f in evidence if (f["service"], f["signal"]) == (service, signal)]


@pytest.fixture
def investigate():
    """Runs the command. The format is JSON unless the arguments choose another."""

    def run(question, *arguments):
        words = ["investigate", question, "--format", "json", *map(str, arguments)]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code != 70, result.stderr
        return Run(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture(scope="session")
def loki(tmp_path_factory):
    """Shared, so each test keeps to dates of its own."""
    with servers.loki(tmp_path_factory.mktemp("loki")) as url:
        yield url


@pytest.fixture
def telemetry(tmp_path):
    return Telemetry(tmp_path / "export")


@pytest.fixture
def model(home, monkeypatch):
    """Names a model, served by a script. Each role behaves well unless the test scripts it."""
    scripted = ScriptedModel()
    with serving(scripted.respond) as url:
        monkeypatch.setenv("OPSAGENT_MODEL", "scripted")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        yield scripted
    LEARNT_CONTEXT_TOKENS.clear()  # a later server may get the same port
    scripted.assert_played_out()


@pytest.fixture
def three_rounds(monkeypatch):
    """Lets a task's model call tools in turn, where by default it has one round."""
    monkeypatch.setenv("OPSAGENT_LLM_ROUNDS", "3")


@pytest.fixture
def failing_api(investigate, telemetry):
    """Asks about a small incident with metrics and logs."""
    telemetry.service("api", error_ratio=0.2).service("mail").log("mail", "INFO sent {n}", 5)
    telemetry.log("api", "INFO ok {n}", 5).log("api", "ERROR [t-{n}] lock wait {n}", 30, since=0)
    return lambda *flags, about="what broke?": investigate(about, *telemetry.flags(), *flags)


@pytest.fixture
def ask_it():
    """Runs `opsagent ask`. The format is JSON unless the arguments choose another."""

    def run(question, *arguments):
        words = ["ask", question, "--format", "json", *map(str, arguments)]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code != 70, result.stderr
        return Run(result.exit_code, result.stdout, result.stderr)

    return run
