"""Connections that another thread can cut.

A `requests` timeout is per read, so a server that drips bytes never trips it. Only shutting the
socket frees the thread that waits on it.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, PoolManager
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.response import HTTPResponse

from opsagent.domain.deadline import Deadline

_watched: ContextVar[tuple[Deadline, list[socket.socket]]] = ContextVar("watched")


@contextmanager
def cut_when_cancelled(deadline: Deadline) -> Iterator[None]:
    sockets: list[socket.socket] = []

    def cut() -> None:
        for sock in sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    token = _watched.set((deadline, sockets))
    try:
        with deadline.aborting(cut):
            yield
    finally:
        _watched.reset(token)


class _Connection(HTTPConnection):
    def getresponse(self) -> HTTPResponse:  # type: ignore[override]
        deadline, sockets = _watched.get()
        sockets.append(self.sock)
        deadline.check()  # in case it was cancelled while connecting
        return super().getresponse()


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
