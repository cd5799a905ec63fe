"""A process that takes pickled jobs on standard input, and answers each on standard output."""

import gc
import os
import pickle
import sys
import threading
from queue import SimpleQueue
from typing import BinaryIO

from opsagent.evaluation.run import CaseJob, attempt


def serve() -> None:
    gc.set_threshold(100_000)  # as the command does, so that times are alike
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What a plugin prints or reads must not touch either.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    jobs: SimpleQueue[CaseJob] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
    while True:
        pickle.dump(attempt(jobs.get()), replies)
        replies.flush()
        gc.collect()


def _listen(requests: BinaryIO, jobs: SimpleQueue[CaseJob]) -> None:
    """The pipe closes when the command ends, however it does, and then so does this process."""
    try:
        while True:
            jobs.put(pickle.load(requests))
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve()
