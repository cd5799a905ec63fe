import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.store.database import HISTORY_FILE
from opsagent.util.units import DAY
from tests.conftest import Run
from tests.support.telemetry import ONSET, Telemetry

RELEASED = Path(__file__).with_name("fixtures")


@pytest.fixture
def store(home):
    return home / HISTORY_FILE


@pytest.fixture
def version_1(store):
    return shutil.copyfile(RELEASED / "version-1.db", store)


@pytest.fixture
def version_2(store):
    return shutil.copyfile(RELEASED / "version-2.db", store)


@pytest.fixture
def history():
    def run(*arguments):
        result = CliRunner().invoke(app, ["history", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code != 70, result.stderr
        return Run(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def trouble(investigate, tmp_path):
    """Investigates a failing service, so many days after 10 February 2026."""

    def run(day, *flags, service="api", about="what broke?", log="lock wait", **faulty):
        made = Telemetry(tmp_path / f"{service}-{day}", ONSET + day * DAY)
        made.service(service, **(faulty or {"error_ratio": 0.2})).log(service, "INFO ok", 2)
        if log:
            made.log(service, f"ERROR {log} {{n}}", 20, since=0)
        return investigate(about, *made.flags(), "--now", int(made.end), *flags)

    return run
