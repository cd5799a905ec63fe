"""The files for TLS to a collector. They are tried here, as gRPC aborts the process on some."""

import ssl
from typing import NamedTuple

from opsagent.errors import UsageError

Variable = tuple[str, str]  # its name, and its value if it has one


class TlsFiles(NamedTuple):
    authority: str
    key: str
    certificate: str


def tls_files(authority: Variable, key: Variable, certificate: Variable) -> TlsFiles:
    """With no file of its own, the key is looked for in the certificate's."""
    files = TlsFiles(authority[1], key[1] or certificate[1], certificate[1])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if files.authority:
            context.load_verify_locations(files.authority)
    except OSError:
        raise UsageError(f"{authority[0]} must name a readable PEM file of certificates.") from None
    try:
        if files.key:
            context.load_cert_chain(files.certificate, files.key, password="")
    except OSError:
        raise UsageError(
            f"{certificate[0]} and {key[0]} must name readable PEM files: "
            "a certificate, and its key with no passphrase."
        ) from None
    return files
