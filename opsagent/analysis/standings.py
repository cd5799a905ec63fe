"""When a service's trouble began, going by the clues that weigh most."""

from opsagent.analysis.clues import Clue
from opsagent.analysis.ranking import Standing
from opsagent.domain.time import MINUTE

# With no call graph, trouble is taken to be related where it began this close in time.
RELATED_SECONDS = 5 * MINUTE


def main_clues(standing: Standing) -> list[Clue]:
    return [clue for clue in standing.clues if clue.weight >= standing.clues[0].weight / 2]


def is_dated(standing: Standing) -> bool:
    return all(clue.fact.onset for clue in main_clues(standing))


def onset_of(standing: Standing) -> float:
    return min(clue.span.start for clue in main_clues(standing))
