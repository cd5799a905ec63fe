import pytest

from opsagent.conversation.state import RouteStep
from opsagent.domain.answer import Role


@pytest.fixture
def books(tmp_path):
    """Write runbooks, and return their folder."""

    def write(files, folder="books"):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, text in files.items():
            (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / folder

    return write


@pytest.fixture(autouse=True)
def routed_to_knowledge(monkeypatch):
    def route(turn):
        return [RouteStep(Role.KNOWLEDGE, turn.question)], None

    monkeypatch.setattr("opsagent.conversation.conversation.route", route)
