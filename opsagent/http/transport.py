"""Connections that can be cancelled, a limit on concurrent requests, and TLS files.

A `requests` timeout applies to each read, so a server that drips bytes never triggers it. Only
shutting down the socket frees the thread that waits on it.
"""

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
from opsagent.settings.files import expand_home
from opsagent.util.concurrency import MAX_WAIT_SECONDS, Deadline, start_thread

_SUCCESSES_TO_RAISE_LIMIT = 20

_current_request: ContextVar[tuple[Deadline, ExitStack]] = ContextVar("current_request")


@contextmanager
def abort_on_cancel(deadline: Deadline) -> Iterator[None]:
    """Shut down the sockets used in this block as soon as the deadline is cancelled."""
    with ExitStack() as cleanup:
        cleanup.callback(_current_request.reset, _current_request.set((deadline, cleanup)))
        yield


def _register_for_abort(sock: socket.socket) -> None:
    deadline, cleanup = _current_request.get()
    # Use a duplicate, because TLS detaches the original's descriptor before its handshake.
    duplicate = cleanup.enter_context(socket.socket(fileno=socket.dup(sock.fileno())))

    def shut_down() -> None:
        with suppress(OSError):
            duplicate.shutdown(socket.SHUT_RDWR)

    cleanup.enter_context(deadline.aborting(shut_down))


def _close_abandoned(connecting: Future[socket.socket]) -> None:
    if not connecting.exception():
        connecting.result().close()


class _Connection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        # A DNS lookup cannot be interrupted, so it runs in a thread that can be abandoned.
        deadline, _ = _current_request.get()
        connecting = start_thread(super()._new_conn, "connect")
        try:
            while not wait([connecting], min(deadline.remaining, MAX_WAIT_SECONDS)).done:
                deadline.check()
            _register_for_abort(connecting.result())
        except BaseException:
            connecting.add_done_callback(_close_abandoned)
            raise
        return connecting.result()

    def request(self, *args: Any, **kwargs: Any) -> None:
        if self.sock:  # the connection is being reused
            _register_for_abort(self.sock)
        super().request(*args, **kwargs)


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


class AbortableAdapter(HTTPAdapter):
    """An adapter whose connections `abort_on_cancel` can shut down from another thread."""

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs)
        _use_abortable_pools(self.poolmanager)

    def proxy_manager_for(self, proxy: str, **proxy_kwargs: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **proxy_kwargs)
        if not proxy.lower().startswith("socks"):
            _use_abortable_pools(manager)
        return manager


def _use_abortable_pools(manager: PoolManager) -> None:
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}


class ConcurrencyLimit:
    """A limit on concurrent requests, which drops when the server is busy and slowly recovers."""

    def __init__(self, limit: int) -> None:
        self._max_limit = self.limit = limit
        self._in_flight = self._successes = 0
        self._changed = threading.Condition()

    @contextmanager
    def slot(self, deadline: Deadline) -> Iterator[None]:
        with deadline.aborting(self._wake), self._changed:
            while self._in_flight >= self.limit:
                deadline.check()
                self._changed.wait(deadline.remaining)
            deadline.check()
            self._in_flight += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    def halve(self) -> None:
        with self._changed:
            self.limit, self._successes = max(1, self.limit // 2), 0

    def note_success(self) -> None:
        with self._changed:
            self._successes += 1
            if self._successes >= _SUCCESSES_TO_RAISE_LIMIT:
                self.limit, self._successes = min(self._max_limit, self.limit + 1), 0
                self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def tls_options(product: str, settings: ServerSettings) -> dict[str, Any]:
    """Return the TLS arguments for `requests`, after checking that the files load.

    During a request, a bad file would look like a failure of the server.
    """
    options: dict[str, Any] = {}
    ssl_context, section = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), product.lower()
    if settings.ca_file:
        options["verify"] = ca_file = str(expand_home(settings.ca_file))
        with _explain_load_errors(ca_file, f"{section}.ca_file", "it holds no PEM certificate"):
            ssl_context.load_verify_locations(ca_file)
    if settings.cert_file:
        certificate = str(expand_home(settings.cert_file))
        key = str(expand_home(settings.key_file or certificate))
        options["cert"] = certificate, key
        files = " and ".join(dict.fromkeys(options["cert"]))
        requirement = "a PEM certificate and its own private key are needed"
        with _explain_load_errors(
            files, f"{section}.cert_file and {section}.key_file", requirement
        ):
            ssl_context.load_cert_chain(certificate, key, password=_refuse_passphrase)
    return options


def _refuse_passphrase() -> NoReturn:
    # OpenSSL would otherwise prompt on the terminal.
    raise ValueError("the key has a passphrase, which `openssl pkey` can remove")


@contextmanager
def _explain_load_errors(files: str, setting: str, ssl_cause: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = ssl_cause if isinstance(error, ssl.SSLError) else getattr(error, "strerror", error)
        raise UsageError(f"Cannot use {files}: {cause}.", f"Check {setting}.") from None
