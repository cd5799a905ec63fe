"""Runs jobs in several processes. One that dies costs its own case only.

`ProcessPoolExecutor` would fail every case then, and cannot stop a running one on Ctrl-C.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial

from opsagent.evaluation.asking import Attempt, CaseJob
from opsagent.util.concurrency import MAX_WAIT_SECONDS, start

# Each holds a whole case in memory.
_MAX_BY_DEFAULT = 8


def usual_width() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_BY_DEFAULT)


def attempts(jobs: Mapping[int, CaseJob], width: int) -> Generator[tuple[int, Attempt], None, None]:
    """As they end. Closing the generator ends every process."""
    waiting = list(jobs.items())[::-1]
    workers: list[_WorkerProcess] = []
    idle: list[_WorkerProcess] = []
    busy: dict[Future[Attempt], tuple[int, _WorkerProcess]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < width:
                if not idle:
                    workers.append(_WorkerProcess())
                worker, (key, job) = idle.pop() if idle else workers[-1], waiting.pop()
                busy[start(partial(worker.attempt, job), "case")] = key, worker
            for future in wait(busy, MAX_WAIT_SECONDS, FIRST_COMPLETED).done:
                (key, worker), result = busy.pop(future), future.result()
                # A task that timed out may still be running there, and would slow the next case.
                if result.report and not result.report.degraded:
                    idle.append(worker)
                else:
                    worker.end()
                yield key, result
    finally:
        for worker in workers:
            worker.end()


class _WorkerProcess:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            # -P: a file in the current folder must not pose as a library.
            [sys.executable, "-P", "-m", "opsagent.evaluation.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the command, which then ends them all
        )

    def attempt(self, job: CaseJob) -> Attempt:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        try:
            pickle.dump(job, requests)
            requests.flush()
            result: Attempt = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            code = self._process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            fix = "If memory ran out, lower --jobs."
            return Attempt(error=f"The process that investigated {job.folder} {how}. {fix}")
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()
