"""From cases to a scorecard."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing

from opsagent.app.runtime import Runtime
from opsagent.domain.scorecard import CaseResult, Scorecard
from opsagent.evaluation.asking import Attempt, CaseJob
from opsagent.evaluation.finding import Case
from opsagent.evaluation.labels import CaseAnswer, LabelError, read_label
from opsagent.evaluation.marking import mark
from opsagent.evaluation.pool import attempts, usual_width


def score(
    cases: Sequence[Case],
    desk: Runtime,
    when: str,
    width: int | None,
    tell: Callable[[CaseResult], None],
) -> Scorecard:
    """The answers stay in this process, and the investigations run in others."""
    started = time.monotonic()
    jobs: dict[int, CaseJob] = {}
    answers: dict[int, CaseAnswer] = {}
    outcomes: dict[int, CaseResult] = {}

    def finish(index: int, answer: CaseAnswer | None, tried: Attempt) -> None:
        outcomes[index] = mark(cases[index], answer, tried, desk.mask)
        tell(outcomes[index])

    for index, case in enumerate(cases):
        try:
            question, answers[index] = read_label(case.path)
        except LabelError as error:
            finish(index, error.answer, Attempt(error=str(error)))
        else:
            jobs[index] = CaseJob(case.path, question, when, desk.choices)
    with closing(attempts(jobs, width or usual_width())) as ended:
        for index, tried in ended:
            finish(index, answers[index], tried)
    model = desk.mask(desk.settings.model) if desk.settings.model else None
    in_order = [outcomes[index] for index in range(len(cases))]
    return Scorecard(in_order, model, when, time.monotonic() - started)
