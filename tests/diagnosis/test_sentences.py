"""The checker against 240 model-labelled sentences about facts that the demo's scenarios gave."""

import json
from pathlib import Path

import pytest

from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.factcheck import find_problem
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope

FOLDER = Path(__file__).with_name("sentences")
DEMO = json.loads((FOLDER / "evidence.json").read_text("utf-8"))
SCOPE, NAMES = Scope.model_validate(DEMO["scope"]), ServiceNames(DEMO["services"], {})
PARTS = ("tuned", "blind-1", "blind-2")
SUPPORTED = ("true", "action")


def checked(part):
    """Yield each sentence's label, its text, and why it was dropped."""
    for line in (FOLDER / f"{part}.txt").read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        label, source, text = line.split(" | ")
        scenario, *ids = source.split()
        cited = [Evidence.model_validate(DEMO["facts"][f"{scenario} {id_}"]) for id_ in ids]
        how = {"advice": label == "action", "question": DEMO["question"]}
        yield label, text, find_problem(text, cited, SCOPE, NAMES, **how)


@pytest.mark.parametrize("part", PARTS)
def test_at_least_95_percent_of_true_sentences_pass(part):
    true = [(text, problem) for label, text, problem in checked(part) if label in SUPPORTED]
    dropped = [(text, problem) for text, problem in true if problem]

    assert len(dropped) < 0.05 * len(true), dropped


@pytest.mark.parametrize("part", PARTS)
def test_no_sentence_that_invents_something_passes(part):
    invented = {text: problem for label, text, problem in checked(part) if label not in SUPPORTED}

    assert invented
    assert [text for text, problem in invented.items() if not problem] == []
