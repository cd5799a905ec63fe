"""Loads the plugins and the settings for a command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from opsagent.cli.exits import Stderr
from opsagent.runs.choices import Choices
from opsagent.runs.desk import Desk


@contextmanager
def desk_for(choices: Choices, stderr: Stderr) -> Iterator[Desk]:
    """What a plugin prints inside the block cannot spoil the command's output."""
    with redirect_stdout(sys.stderr):
        desk = Desk(choices)
        stderr.mask = desk.mask
        yield desk
