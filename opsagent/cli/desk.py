"""Loads the plugins and the settings for a command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from opsagent.app.runtime import RunOptions, Runtime
from opsagent.cli.exits import Stderr


@contextmanager
def load_runtime(choices: RunOptions, stderr: Stderr) -> Iterator[Runtime]:
    """What a plugin prints inside the block cannot spoil the command's output."""
    with redirect_stdout(sys.stderr):
        desk = Runtime(choices)
        stderr.mask = desk.mask
        yield desk
