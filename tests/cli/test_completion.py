import os
import subprocess
import sys
from pathlib import Path

import pytest

from opsagent.cli.main import SUMMARIES

ROOT = Path(__file__).parents[2]
CONTEXTS = "[contexts.prod]\n[contexts.preview]\n[contexts.staging]\n"


def asked(shell, line, *python_flags):
    """As the script that Typer installs for the shell would ask."""
    words = f"opsagent {line}".split(" ")
    variables = {
        "PYTHONPATH": str(ROOT),
        "_OPSAGENT_COMPLETE": f"complete_{shell}",
        "COMP_WORDS": " ".join(words),
        "COMP_CWORD": str(len(words) - 1),
        "_TYPER_COMPLETE_ARGS": " ".join(words),
        "_TYPER_COMPLETE_WORD_TO_COMPLETE": words[-1],
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    command = [sys.executable, *python_flags, "-m", "opsagent"]
    environment = os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("do", ["doctor"]),
        ("doctor --format ", ["terminal", "json"]),
        ("investigate why --fail-on in", ["incident", "inconclusive"]),
        ("investigate why --scenario re", ["retry-storm", "recovered"]),
    ],
)
def test_completes(line, offered):
    assert asked("bash", line).stdout.split() == offered


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell"])
def test_completes_contexts_without_loading_the_product(home, shell):
    (home / "config.toml").write_text(CONTEXTS)

    answer = asked(shell, "doctor --context pr", "-X", "importtime")

    names = ("prod", "preview", "staging")
    assert [name for name in names if name in answer.stdout] == ["prod", "preview"]
    imported = {line.rpartition("|")[2].strip() for line in answer.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint(
        {"numpy", "requests", "opsagent.app.runtime", "opsagent.settings.schema"}
    )


def test_a_broken_settings_file_offers_nothing(home):
    (home / "config.toml").write_text("[contexts.")

    answer = asked("bash", "doctor --context ")

    assert (answer.stdout.strip(), answer.stderr) == ("", "")


def test_fish_is_offered_no_piece_of_a_summary():
    offered = [line.partition("\t")[0] for line in asked("fish", "").stdout.splitlines()]

    assert sorted(offered) == sorted(SUMMARIES)
