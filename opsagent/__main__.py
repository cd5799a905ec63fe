import os
import sys

# `python -m` puts the current folder first, where a file could pose as a plugin or a library.
if sys.path and sys.path[0] in ("", os.getcwd()) and not sys.flags.safe_path:  # noqa: PTH109
    del sys.path[0]

from opsagent.cli.main import run

run()
