import json

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from tests.conftest import Run
from tests.support.telemetry import Telemetry


@pytest.fixture
def cases(tmp_path):
    (folder := tmp_path / "cases").mkdir()
    return folder


@pytest.fixture
def add_case(cases):
    """Return a function that writes a case in which api fails, unless it is `calm`."""

    def add(name, truth="api", calm=False, **label):
        (folder := cases / name).mkdir(parents=True)
        faulty = {} if calm else {"error_ratio": 0.2}
        Telemetry(folder).service("api", **faulty).service("mail").flags()
        (folder / "case.json").write_text(json.dumps({"root_cause_service": truth, **label}))
        return folder

    return add


@pytest.fixture
def evaluate():
    """Runs the command. The format is JSON unless the arguments choose another."""

    def run(*arguments):
        words = ["eval", "--format", "json", "--jobs", "1", *map(str, arguments)]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code != 70, result.stderr
        return Run(result.exit_code, result.stdout, result.stderr)

    return run
