"""A search of one folder. Here, other processes can import it."""

from opsagent.domain.context import Context
from opsagent.domain.deadline import Deadline
from opsagent.knowledge.library import Library
from opsagent.knowledge.matching import best_sections


def found_in(folder, cache, words):
    context = Context("test", Deadline(60))
    return Library((folder,), cache).consult(lambda index: best_sections(index, words, 3), context)
