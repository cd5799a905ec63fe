import pytest

from opsagent.conversation.state import RouteStep
from opsagent.domain.answer import Role


@pytest.fixture
def query(ask_it, monkeypatch):
    """What the query role says, whatever the router would make of the question."""

    def route(turn):
        return [RouteStep(Role.QUERY, turn.question)], None

    monkeypatch.setattr("opsagent.conversation.conversation.route", route)

    def ask(question, *flags):
        answer = ask_it(question, *flags).report
        part = answer["parts"][0]
        figures = [
            figure for measurement in part["measurements"] for figure in measurement["figures"]
        ]
        return part | {"figures": figures, "answer": answer}

    return ask
