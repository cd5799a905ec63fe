"""Connections that can be cancelled, a cap on requests in flight, and TLS files."""

import socket
import ssl
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn

from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, PoolManager
from urllib3.connection import HTTPConnection, HTTPSConnection

from opsagent.errors import UsageError
from opsagent.settings.connections import ServerSettings
from opsagent.settings.files import expanded
from opsagent.util.concurrency import MAX_WAIT_SECONDS, Deadline, start

_ANSWERS_TO_WIDEN = 20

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


class ConcurrencyLimit:
    def __init__(self, width: int) -> None:
        self._widest = self.width = width
        self._inside = self._answers = 0
        self._changed = threading.Condition()

    @contextmanager
    def entered(self, deadline: Deadline) -> Iterator[None]:
        with deadline.aborting(self._wake), self._changed:
            while self._inside >= self.width:
                deadline.check()
                self._changed.wait(deadline.remaining)
            deadline.check()
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def narrow(self) -> None:
        with self._changed:
            self.width, self._answers = max(1, self.width // 2), 0

    def note_answer(self) -> None:
        with self._changed:
            self._answers += 1
            if self._answers >= _ANSWERS_TO_WIDEN:
                self.width, self._answers = min(self._widest, self.width + 1), 0
                self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def tls_options(product: str, settings: ServerSettings) -> dict[str, Any]:
    """As `requests` takes them."""
    options: dict[str, Any] = {}
    trial, source = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), product.lower()
    if settings.ca_file:
        options["verify"] = authority = str(expanded(settings.ca_file))
        with _loading(authority, f"{source}.ca_file", "it holds no PEM certificate"):
            trial.load_verify_locations(authority)
    if settings.cert_file:
        certificate = str(expanded(settings.cert_file))
        key = str(expanded(settings.key_file or certificate))
        options["cert"] = certificate, key
        files = " and ".join(dict.fromkeys(options["cert"]))
        flaw = "a PEM certificate and its own private key are needed"
        with _loading(files, f"{source}.cert_file and {source}.key_file", flaw):
            trial.load_cert_chain(certificate, key, password=_refuse_passphrase)
    return options


def _refuse_passphrase() -> NoReturn:
    # OpenSSL would otherwise prompt on the terminal.
    raise ValueError("the key has a passphrase, which `openssl pkey` can remove")


@contextmanager
def _loading(files: str, setting: str, flaw: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = flaw if isinstance(error, ssl.SSLError) else getattr(error, "strerror", error)
        raise UsageError(f"Cannot use {files}: {cause}.", f"Check {setting}.") from None
