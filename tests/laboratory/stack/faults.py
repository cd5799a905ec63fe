"""Each fault is a context that lasts until it is mended, and yields the fact to be named."""

import os
import shutil
import signal
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import psycopg2
import redis

from tests.laboratory.background import repeating
from tests.laboratory.stack import configs

# Redis checks its memory before a script and not during it, so this ends well above the limit.
BULK_IMPORT = "for n = 1, 200 do redis.call('SET', 'import:' .. n, string.rep('x', 100000)) end"
SMALL_VOLUME = 256 * 2**20


class UnavailableError(Exception):
    """This copy of the stack cannot have that fault."""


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


@contextmanager
def rate_limit(lab):
    """A reload limits each client's requests, but all of them come from one address."""
    lab.configure_nginx(configs.nginx(lab.ports, lab.log_folder, rate_limit="2r/s"))
    yield "per_client"
    lab.configure_nginx(configs.nginx(lab.ports, lab.log_folder))


@contextmanager
def full_volume(lab):
    """A backup fills Redis's volume in half a minute. Once a snapshot fails, so do writes."""
    backup = lab.folder / "redis" / "backup.tar"
    usage = shutil.disk_usage(backup.parent)
    if not backup.parent.is_symlink() or usage.total > SMALL_VOLUME:
        raise UnavailableError("Set LABORATORY_VOLUME to a file system of at most 256 MiB.")
    with backup.open("wb", buffering=0) as file:
        for _ in range(29):
            file.write(bytes(usage.free // 30))
            time.sleep(1)
        # The second round takes the blocks that the file system had only set aside.
        for _ in range(2):
            with suppress(OSError):
                while True:
                    file.write(bytes(1024))
            os.fsync(file.fileno())
    with redis.Redis("127.0.0.1", lab.ports["redis"], socket_timeout=60) as store:
        store.bgsave()
        yield None
        backup.unlink()
        with suppress(redis.ResponseError):  # Redis may be trying again already
            store.bgsave()


@contextmanager
def early_release(lab):
    """A release of catalog reads a column whose migration has not run."""
    lab.restart_application("catalog", RELEASE="2.4.0")
    yield "discount"
    lab.restart_application("catalog")


@contextmanager
def read_only(lab):
    """Postgres is left read-only, as after maintenance."""
    with closing(lab.connect("postgres")) as connection:
        connection.autocommit = True

        def turn(state):
            connection.cursor().execute(f"ALTER SYSTEM SET default_transaction_read_only = {state}")
            connection.cursor().execute("SELECT pg_reload_conf()")

        turn("on")
        yield "read-only"
        turn("off")


@contextmanager
def file_leak(lab):
    """A feature flag makes cart leak a file for each request, and run out in about a minute."""
    flag = lab.folder / "audit.flag"
    flag.touch()
    yield "open files"
    flag.unlink()
    lab.restart_application("cart")


FAULTS = {
    "lock": table_lock,
    "connections": exhausted_connections,
    "maxmemory": maxmemory,
    "stop-redis": stopped_redis,
    "upstream": wrong_upstream,
    "rate-limit": rate_limit,
    "full-volume": full_volume,
    "early-release": early_release,
    "read-only": read_only,
    "file-leak": file_leak,
}
