"""Checks the certificate files up front; during a request their faults look like the server's."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from opsagent.errors import UsageError
from opsagent.settings.connections import ServerSettings
from opsagent.settings.files import expanded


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
