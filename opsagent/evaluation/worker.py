"""A process that takes pickled jobs on standard input, and answers each on standard output."""

import gc
import os
import pickle
import sys
import threading
from queue import SimpleQueue
from typing import BinaryIO

from opsagent.evaluation.run import CaseJob, attempt_case


def serve() -> None:
    gc.set_threshold(100_000)  # as the command does, so that timings are comparable
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Keep a plugin that prints or reads from touching the two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    jobs: SimpleQueue[CaseJob] = SimpleQueue()
    threading.Thread(target=_read_jobs, args=(requests, jobs), daemon=True).start()
    while True:
        pickle.dump(attempt_case(jobs.get()), replies)
        replies.flush()
        gc.collect()


def _read_jobs(requests: BinaryIO, jobs: SimpleQueue[CaseJob]) -> None:
    """Queue the jobs. Exit when the pipe closes, which happens however the command ends."""
    try:
        while True:
            jobs.put(pickle.load(requests))
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve()
