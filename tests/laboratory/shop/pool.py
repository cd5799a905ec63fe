"""A bounded pool of SQLite connections."""

import queue
import sqlite3

from prometheus_client import Counter, Gauge

_NAME = "db_client_connection_pool_name"
COUNT = Gauge("db_client_connection_count", "Connections.", [_NAME, "db_client_connection_state"])
MAX = Gauge("db_client_connection_max", "Most connections allowed.", [_NAME])
PENDING = Gauge("db_client_connection_pending_requests", "Requests that wait for one.", [_NAME])
TIMEOUTS = Counter("db_client_connection_timeouts", "Waits that timed out.", [_NAME])


class PoolTimeoutError(Exception):
    pass


class Pool:
    def __init__(self, name, path, size, timeout):
        self._name, self._timeout = name, timeout
        self._idle = queue.Queue(size)
        for _ in range(size):
            self._idle.put(sqlite3.connect(path, check_same_thread=False))
        MAX.labels(name).set(size)
        COUNT.labels(name, "idle").set_function(self._idle.qsize)
        COUNT.labels(name, "used").set_function(lambda: size - self._idle.qsize())

    def acquire(self):
        try:
            with PENDING.labels(self._name).track_inprogress():
                return self._idle.get(timeout=self._timeout)
        except queue.Empty:
            TIMEOUTS.labels(self._name).inc()
            problem = f"couldn't get a connection after {self._timeout:.2f} sec"
            raise PoolTimeoutError(problem) from None

    def release(self, connection):
        self._idle.put(connection)
