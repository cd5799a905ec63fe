"""Small test scenes that share one real server, each on its own days."""

from contextlib import contextmanager

import numpy as np

from opsagent.util.units import DAY, HOUR
from tests.support import remote_write, servers
from tests.support.exposition import Exposition
from tests.support.telemetry import ONSET

PROGRAMS = ("prometheus", "prometheus3", "victoria-metrics", "cortex")


class Scenes:
    """A set of scenes. Each is a function of an exposition and `step(usual, faulty)`."""

    def __init__(self):
        self._scenes = {}

    def add(self, name=None, *, scrape=30, before=1.5 * HOUR, after=HOUR / 2):
        def register(write):
            onset = ONSET + 3 * DAY * len(self._scenes)
            times = np.arange(onset - before, onset + after, float(scrape))
            self._scenes[name or write.__name__] = (write, onset, times)
            return write

        return register

    def onset(self, name):
        return int(self._scenes[name][1])

    @contextmanager
    def served(self, folder, program, *flags):
        with servers.receiver(folder, program, *flags) as url:
            for write, onset, times in self._scenes.values():
                out = Exposition(times)
                write(out, lambda usual, faulty, late=times >= onset: np.where(late, faulty, usual))
                remote_write.write(url, out)
            if program == "victoria-metrics":
                remote_write.await_indexing(url, out)
            yield url
