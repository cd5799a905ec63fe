"""Prints how often runbook search finds the right section, or rightly finds none."""

import tomllib

from processes import ROOT

from opsagent.domain.events import Context
from opsagent.runbooks.index import Index, RunbookLibrary
from opsagent.runbooks.search import best_sections
from opsagent.util.concurrency import Deadline


def score(index: Index) -> None:
    sets = tomllib.loads((ROOT / "tests/runbooks/questions.toml").read_text("utf-8"))
    for name, questions in sets.items():
        right: dict[bool, list[bool]] = {True: [], False: []}
        for question, wanted in questions.items():
            found = "".join(section.heading for section in best_sections(index, question, 1))
            right[bool(wanted)].append(ok := wanted in found if wanted else not found)
            if not ok:
                print(f"  {question} -> {found or 'not covered'}")
        covered, uncovered = (f"{sum(right[key])} of {len(right[key])}" for key in (True, False))
        print(f"{name}: right section {covered}; rightly not covered {uncovered}")


if __name__ == "__main__":
    RunbookLibrary((ROOT / "opsagent/demo/runbooks",)).consult(
        score, Context("score", Deadline(60))
    )
