"""Searches one folder of runbooks. It is a module so that other processes can import it."""

from opsagent.domain.events import Context
from opsagent.runbooks.index import RunbookLibrary
from opsagent.runbooks.search import best_sections
from opsagent.util.concurrency import Deadline


def found_in(folder, cache, words):
    context = Context("test", Deadline(60))
    return RunbookLibrary((folder,), cache).consult(
        lambda index: best_sections(index, words, 3), context
    )
