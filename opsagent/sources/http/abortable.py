"""Connections that another thread can cut.

A `requests` timeout is per read, so a server that drips bytes never trips it. Only shutting the
socket frees the thread that waits on it.
"""

import socket
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, PoolManager
from urllib3.connection import HTTPConnection, HTTPSConnection

from opsagent.util.concurrency import MAX_WAIT_SECONDS, Deadline, start

_watched: ContextVar[tuple[Deadline, ExitStack]] = ContextVar("watched")


@contextmanager
def cut_when_cancelled(deadline: Deadline) -> Iterator[None]:
    with ExitStack() as cleanup:
        cleanup.callback(_watched.reset, _watched.set((deadline, cleanup)))
        yield


def _watch(sock: socket.socket) -> None:
    deadline, cleanup = _watched.get()
    # A duplicate, because TLS takes the original's descriptor away before its handshake.
    twin = cleanup.enter_context(socket.socket(fileno=socket.dup(sock.fileno())))

    def cut() -> None:
        with suppress(OSError):
            twin.shutdown(socket.SHUT_RDWR)

    cleanup.enter_context(deadline.aborting(cut))


def _discard(connecting: Future[socket.socket]) -> None:
    if not connecting.exception():
        connecting.result().close()


class _Connection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        # Nothing interrupts a name look-up, so it gets a thread that can be left behind.
        deadline, _ = _watched.get()
        connecting = start(super()._new_conn, "connect")
        try:
            while not wait([connecting], min(deadline.remaining, MAX_WAIT_SECONDS)).done:
                deadline.check()
            _watch(connecting.result())
        except BaseException:
            connecting.add_done_callback(_discard)
            raise
        return connecting.result()

    def request(self, *args: Any, **kwargs: Any) -> None:
        if self.sock:  # it may be an earlier request's
            _watch(self.sock)
        super().request(*args, **kwargs)


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


class AbortableAdapter(HTTPAdapter):
    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs)
        _use_our_pools(self.poolmanager)

    def proxy_manager_for(self, proxy: str, **proxy_kwargs: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **proxy_kwargs)
        if not proxy.lower().startswith("socks"):
            _use_our_pools(manager)
        return manager


def _use_our_pools(manager: PoolManager) -> None:
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
