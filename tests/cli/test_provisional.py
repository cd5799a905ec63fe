"""What a slow run shows on a terminal before it ends."""

import opsagent
from opsagent.domain.events import FoundSoFar
from tests.support.terminal import terminal

QUESTION = "why was order-service slow last night at 22:00?"
WAITING_AGENT = """
import time
from pathlib import Path
from opsagent.plugin import Agent, Finding

class Waiting(Agent):
    id = "waiting-agent"
    description = "Waits for a file."

    def sweep(self, assignment):
        while not Path(__file__).with_name("go").exists():
            time.sleep(0.05)
        return Finding(has_data=False)
"""


def test_shows_the_suspect_while_an_agent_still_runs(home):
    (plugin := home / "waiting.py").write_text(WAITING_AGENT)

    with terminal("investigate", QUESTION, "--demo", "--plugin", str(plugin)) as screen:
        assert "waiting-agent" in screen.until("Provisional, and may change: ")
        screen.until("order-service")
        (home / "go").touch()

        screen.until("INCIDENT")


def test_is_never_an_all_clear(monkeypatch):
    said = []
    monkeypatch.setattr(
        "opsagent.supervisor.supervisor.FoundSoFar",
        lambda conclusion: said.append(conclusion()) or FoundSoFar(conclusion),
    )

    report = opsagent.investigate(
        "was anything wrong last night at 22:00?", demo=True, scenario="nightly-job"
    )

    assert report.verdict == "healthy"
    assert (len(said), said[-1]) == (len(report.tasks) - 1, "")
    # Traces alone cannot tell that the job recurs, so they may name it if their agent ends first.
    assert all(text.startswith("inventory-service slowed") for text in said if text)
