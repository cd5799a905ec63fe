"""An answer, for a terminal or as JSON."""

from typing import TextIO
from zoneinfo import ZoneInfo

from opsagent.domain.answer import Answer


def answer_json(answer: Answer) -> str:
    return answer.model_dump_json(indent=2, context={"zone": ZoneInfo(answer.timezone)}) + "\n"


def answer_text(answer: Answer, verbose: bool, stream: TextIO) -> str:
    return answer.answer + "\n"  # TEMPORARY
