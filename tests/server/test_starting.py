import socket
import sys

import pytest
from typer.testing import CliRunner

from opsagent import errors
from opsagent.cli.main import app


def refusal(*flags, code=2):
    result = CliRunner().invoke(app, ["serve", "--port", "0", *map(str, flags)])
    assert (result.exit_code, result.stdout) == (code, ""), result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "settings", "words"),
    [
        ((), "", "no source to read"),
        (("--from", "nowhere"), "", "Cannot read nowhere"),
        (("--demo", "--host", "0.0.0.0"), "", "Set OPSAGENT_SERVER_TOKEN"),
        (("--demo", "--host", "0.0.0.0"), 'token = " "', "Set OPSAGENT_SERVER_TOKEN"),
        (("--demo",), 'token = "a"\ntoken_file = "b"', "both token and token_file"),
        (("--demo",), 'token_file = "gone"', "Check server.token_file"),
        (("--demo",), 'publish = ["email"]', "server.publish"),
        (("--demo",), 'public_url = "ops.example"', "server.public_url"),
    ],
)
def test_what_is_wrong_is_said_at_the_start(home, flags, settings, words):
    (home / "config.toml").write_text(f"[server]\n{settings}")

    assert words in refusal(*flags)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = refusal("--demo", "--port", port)

    assert f"port {port}: Address already in use" in said
    assert "--port" in said


def test_a_store_that_cannot_take_alerts_stops_the_start(home, files):
    (home / "history.db").write_text("not a database")

    assert "is damaged" in refusal(*files, code=4)


def test_without_the_extra_it_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)

    said = refusal("--demo")

    assert errors.install_command("server") in said
    assert all(word in said for word in ("install", "fastapi", "uvicorn", "prometheus-client"))
    assert "opentelemetry" not in said


def test_other_commands_do_not_read_the_token_file(home, failing_api):
    (home / "config.toml").write_text('[server]\ntoken_file = "gone"')

    assert failing_api().code == 0
