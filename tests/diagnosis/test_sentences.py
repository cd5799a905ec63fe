"""The checker against 240 model-labelled sentences about facts that the demo's scenarios gave."""

import json
from pathlib import Path

from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.factcheck import find_problem
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope

FOLDER = Path(__file__).with_name("sentences")
DEMO = json.loads((FOLDER / "evidence.json").read_text("utf-8"))
SCOPE, NAMES = Scope.model_validate(DEMO["scope"]), ServiceNames(DEMO["services"], {})
SUPPORTED = ("true", "action")


def checked():
    """Yield each sentence's label, its text, and why it was dropped."""
    for line in "".join(path.read_text("utf-8") for path in FOLDER.glob("*.txt")).splitlines():
        if line.startswith("#"):
            continue
        label, source, text = line.split(" | ")
        scenario, *ids = source.split()
        cited = [Evidence.model_validate(DEMO["facts"][f"{scenario} {id_}"]) for id_ in ids]
        how = {"advice": label == "action", "question": DEMO["question"]}
        yield label, text, find_problem(text, cited, SCOPE, NAMES, **how)


def test_at_least_95_percent_of_true_sentences_pass():
    true = [(text, problem) for label, text, problem in checked() if label in SUPPORTED]
    dropped = [(text, problem) for text, problem in true if problem]

    assert len(dropped) < 0.05 * len(true), dropped


def test_no_sentence_that_invents_something_passes():
    invented = {text: problem for label, text, problem in checked() if label not in SUPPORTED}

    assert invented
    assert [text for text, problem in invented.items() if not problem] == []
