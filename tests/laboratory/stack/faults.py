"""Each fault is a context that lasts until it is mended, and yields the fact to be named."""

import signal
from contextlib import ExitStack, closing, contextmanager, suppress

import psycopg2
import redis

from tests.laboratory.background import repeating
from tests.laboratory.stack import configs

# Redis checks its memory before a script and not during it, so this ends well above the limit.
BULK_IMPORT = "for n = 1, 200 do redis.call('SET', 'import:' .. n, string.rep('x', 100000)) end"


@contextmanager
def table_lock(lab):
    """A migration alters the table of orders, and never commits."""
    with closing(lab.connect("migrations")) as connection:
        connection.cursor().execute("ALTER TABLE orders ADD COLUMN note text")
        yield connection.get_backend_pid()


@contextmanager
def exhausted_connections(lab):
    """A reporting job takes every free connection, and leaves it idle."""

    def take_all():
        with suppress(psycopg2.OperationalError):
            while True:
                held.enter_context(closing(lab.connect("reporting")))

    with ExitStack() as held:
        take_all()
        # A request that was under way frees its connection a moment later.
        with repeating(take_all, lambda: 3):
            yield None


@contextmanager
def maxmemory(lab):
    """An import puts Redis over its limit. By default it evicts nothing, and refuses writes."""
    with redis.Redis("127.0.0.1", lab.ports["redis"], socket_timeout=60) as store:
        store.eval(BULK_IMPORT, 0)
        yield "maxmemory"
        store.delete(*store.keys("import:*"))


@contextmanager
def stopped_redis(lab):
    """Redis shuts down, and its exporter stays up."""
    lab.processes.stop("redis", signal.SIGTERM)
    yield None
    lab.start_redis()


@contextmanager
def wrong_upstream(lab):
    """A reload sends the requests for orders to a port on which nothing listens."""
    lab.configure_nginx(configs.nginx(lab.ports | {"orders": lab.ports["unused"]}, lab.log_folder))
    yield lab.ports["unused"]
    lab.configure_nginx(configs.nginx(lab.ports, lab.log_folder))


FAULTS = {
    "lock": table_lock,
    "connections": exhausted_connections,
    "maxmemory": maxmemory,
    "stop-redis": stopped_redis,
    "upstream": wrong_upstream,
}
