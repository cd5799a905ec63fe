from pathlib import Path

import pytest

import opsagent
from opsagent.demo.menu import MENU
from opsagent.demo.scenarios import SCENARIOS
from tests.support.telemetry import DEMO_FLAGS, DEMO_NOW


def test_a_scenario_implies_the_demo(investigate):
    run = investigate(MENU["certificate"].question, "--scenario", "certificate", *DEMO_FLAGS)

    assert run.cause == ("payment-service", "certificate")
    assert run.report["simulated"]


def test_python_takes_a_scenario():
    question = MENU["bad-release"].question
    report = opsagent.investigate(question, scenario="bad-release", now=DEMO_NOW)

    assert report.suspects[0].service == "cart-service"


@pytest.mark.parametrize("name", ["nope", ""])
def test_an_unknown_name_lists_the_choices(investigate, name):
    run = investigate("what broke?", "--scenario", name)

    assert run.code == 2
    assert f"no scenario {name!r}" in run.err
    for choice, offer in MENU.items():
        assert all(text in run.err for text in (choice, *offer))


def test_a_scenario_and_files_do_not_go_together(investigate, home):
    run = investigate("what broke?", "--scenario", "pool", "--from", home)

    assert run.code == 2
    assert "different places" in run.err


def test_every_choice_exists_and_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "investigating.md").read_text()

    assert [name for name in MENU if name not in SCENARIOS or f"| `{name}` |" not in page] == []
