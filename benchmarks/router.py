"""Prints the share of each file of questions that the rule router gets right, and its mistakes."""

import json
import sys
from pathlib import Path
from typing import Any

from opsagent.conversation.router import PreviousTurn, by_rules
from opsagent.domain.answer import Role

QUESTIONS = Path(__file__).parents[1] / "tests/conversation/questions"


def cases(path: Path) -> list[dict[str, Any]]:
    """Read one JSON object a line. A line with no question says where the file came from."""
    lines = [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]
    return [line for line in lines if "question" in line]


def routed(case: dict[str, Any]) -> list[str]:
    before = PreviousTurn(
        role=Role(case["previous"]) if "previous" in case else None,
        asked_back=case.get("asked_back", False),
        unhappy=case.get("unhappy", False),
        has_service=case.get("has_service", False),
        has_report=case.get("previous") == Role.INVESTIGATOR,
    )
    return [step.role.value for step in by_rules(case["question"], before).steps]


def mistakes(path: Path) -> list[str]:
    return [
        f"{case['question']} → {' '.join(got)}, not {' '.join(case['route'])}"
        for case in cases(path)
        if (got := routed(case)) != case["route"]
    ]


def main() -> None:
    for path in [Path(name) for name in sys.argv[1:]] or sorted(QUESTIONS.glob("*.jsonl")):
        total, wrong = len(cases(path)), mistakes(path)
        right = total - len(wrong)
        print(f"{path.name}: {right} of {total} right ({right / max(total, 1):.0%})")
        for line in wrong:
            print(f"  {line}")


if __name__ == "__main__":
    main()
