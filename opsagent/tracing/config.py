"""The OTEL_* variables and TLS files that decide where traces go."""

import math
import re
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from opsagent.errors import UsageError

_DEFAULT_ENDPOINTS = {"http/protobuf": "http://localhost:4318", "grpc": "http://localhost:4317"}
_DEFAULT_SECONDS, _MAX_SECONDS = 10.0, 3600.0
# The specification counts a timeout in milliseconds, and Python's SDK in seconds. Nobody means
# fewer milliseconds than this.
_MIN_MILLISECONDS = 100
_HEADER = re.compile(r"\s*[\w!#$%&'*+.^`|~-]+\s*=([ -~]*)", re.ASCII)
_CAPTURING = ("true", "span_only", "span_and_event")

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


@dataclass(frozen=True, slots=True)
class Collector:
    endpoint: str
    grpc: bool
    seconds: float
    secrets: tuple[str, ...]
    tls: TlsFiles

    @property
    def address(self) -> str:
        return _netloc(self.endpoint).rpartition("@")[2]


@dataclass(frozen=True, slots=True)
class Export:
    collector: Collector | None
    console: bool
    with_content: bool


def read_export(environment: Mapping[str, str], warn: Callable[[str], None]) -> Export:
    """Raises `UsageError` where the destination is in doubt. No message quotes a value."""
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    exporters = {
        one.strip() for one in given.get("OTEL_TRACES_EXPORTER", "otlp").lower().split(",")
    }
    if exporters - {"otlp", "console", "none", ""}:
        raise UsageError("OTEL_TRACES_EXPORTER must be otlp, console or none.")
    capture = given.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    collector = _collector(given, warn) if "otlp" in exporters else None
    return Export(collector, "console" in exporters, capture.lower() in _CAPTURING)


def _collector(given: Mapping[str, str], warn: Callable[[str], None]) -> Collector:
    name, protocol = _otlp(given, "PROTOCOL")
    if (protocol := protocol.lower() or "http/protobuf") not in _DEFAULT_ENDPOINTS:
        raise UsageError(f"{name} must be http/protobuf or grpc.")
    grpc, usual = protocol == "grpc", _DEFAULT_ENDPOINTS[protocol]
    name, endpoint = _otlp(given, "ENDPOINT")
    if not _is_address(endpoint := endpoint or usual, grpc):
        raise UsageError(f"{name} must be an address such as {usual}.")
    if not grpc and "_TRACES_" not in name:
        parts = urlsplit(endpoint)
        endpoint = parts._replace(path=f"{parts.path.rstrip('/')}/v1/traces").geturl()
    files = (_otlp(given, what) for what in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
    return Collector(endpoint, grpc, _seconds(given, warn), _secrets(given), tls_files(*files))


def _otlp(given: Mapping[str, str], what: str) -> tuple[str, str]:
    """The name and value of the variable for traces, or else of the one for all signals."""
    own = f"OTEL_EXPORTER_OTLP_TRACES_{what}"
    name = own if own in given else f"OTEL_EXPORTER_OTLP_{what}"
    return name, given.get(name, "")


def _netloc(endpoint: str) -> str:
    return urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").netloc


def _is_address(endpoint: str, grpc: bool) -> bool:
    with suppress(ValueError):
        parts = urlsplit(f"https://{endpoint}" if grpc and "://" not in endpoint else endpoint)
        plain = endpoint.isprintable() and " " not in endpoint
        return (
            plain and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        )
    return False


def _seconds(given: Mapping[str, str], warn: Callable[[str], None]) -> float:
    name, value = _otlp(given, "TIMEOUT")
    with suppress(ValueError):
        if (number := float(value or _DEFAULT_SECONDS) or math.inf) > 0:  # 0 is no limit
            return min(number if number < _MIN_MILLISECONDS else number / 1000, _MAX_SECONDS)
    warn(f"{name} is ignored: it must be a number of milliseconds.")
    return _DEFAULT_SECONDS


def _secrets(given: Mapping[str, str]) -> tuple[str, ...]:
    """The headers' values, which the libraries quote when they fail."""
    name, headers = _otlp(given, "HEADERS")
    values: list[str] = []
    for header in filter(str.strip, headers.split(",")):
        if not (match := _HEADER.fullmatch(header)) or not unquote(match[1]).isprintable():
            raise UsageError(f"{name} must be like name=value,other=value.")
        values += [match[1].strip(), unquote(match[1]).strip()]
    return tuple(values)
