import pytest
from typer.testing import CliRunner

from opsagent.app.investigation import investigate as run_investigation
from opsagent.app.options import RunOptions
from opsagent.app.publishing import publish_if_new, publish_report
from opsagent.app.runtime import Runtime
from opsagent.cli.main import app
from opsagent.publish import base
from opsagent.publish import jira as project
from tests.support import destinations
from tests.support.telemetry import DEMO_NOW, DEMO_QUESTION


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(base, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(project, "SEARCH_PAUSES", (0.001, 0.001))


def _configured(running, monkeypatch):
    with running as stand_in:
        for name, value in stand_in.environment.items():
            monkeypatch.setenv(name, value)
        yield stand_in


@pytest.fixture
def slack(home, monkeypatch):
    yield from _configured(destinations.slack(), monkeypatch)


@pytest.fixture
def webhook(home, monkeypatch):
    yield from _configured(destinations.webhook(), monkeypatch)


@pytest.fixture
def jira(home, monkeypatch, request):
    yield from _configured(destinations.jira(getattr(request, "param", True)), monkeypatch)


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    """The demo's report, which has no id."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("demo"))
        patch.setenv("OPSAGENT_HOME", str(folder))
        runtime = Runtime(RunOptions(demo=True, now=DEMO_NOW, tz="Europe/Berlin", model=""))
        return run_investigation(runtime, DEMO_QUESTION)


@pytest.fixture
def send(report):
    """Publish as a person does."""
    return lambda name, report=report, **more: publish_report(
        Runtime(RunOptions()), report, name, **more
    )


@pytest.fixture
def auto_publish(report):
    """Publish as the server does, and return whether it was sent."""
    return lambda name, report=report, link=None: (
        publish_if_new(Runtime(RunOptions()), report, name, link).is_new
    )


@pytest.fixture
def command():
    def run(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code != 70, result.stderr
        return result

    return run


@pytest.fixture
def saved(failing_api):
    return failing_api().report["id"]
