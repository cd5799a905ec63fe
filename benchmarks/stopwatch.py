"""Runs a command and writes its wall time, peak memory and exit code to a file.

A child's peak memory starts at its parent's, so the parent has to be as small as this.
"""

import os
import sys
import time

result, *command = sys.argv[1:]
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
seconds = time.perf_counter() - started
megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
with open(result, "w") as file:  # noqa: PTH123
    print(seconds, megabytes, os.waitstatus_to_exitcode(status), file=file)
