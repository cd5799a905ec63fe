"""Reads the OTEL_* variables that decide where traces go. The SDK reads the others itself."""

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
_DEFAULT_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 10.0, 3600.0
# The specification counts a timeout in milliseconds, and Python's SDK in seconds. A value
# below this is read as seconds.
_MIN_TIMEOUT_MILLISECONDS = 100
_HEADER = re.compile(r"\s*[\w!#$%&'*+.^`|~-]+\s*=([ -~]*)", re.ASCII)
_CAPTURE_VALUES = ("true", "span_only", "span_and_event")

_Variable = tuple[str, str]  # its name, and its value or an empty string


class TlsFiles(NamedTuple):
    authority: str
    key: str
    certificate: str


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
class ExportConfig:
    collector: Collector | None
    console: bool
    with_content: bool


def read_export_config(environment: Mapping[str, str], warn: Callable[[str], None]) -> ExportConfig:
    """Read the variables. Raises `UsageError` for a bad one, and never quotes its value."""
    variables = {name: value.strip() for name, value in environment.items() if value.strip()}
    exporters = {
        name.strip() for name in variables.get("OTEL_TRACES_EXPORTER", "otlp").lower().split(",")
    }
    if exporters - {"otlp", "console", "none", ""}:
        raise UsageError("OTEL_TRACES_EXPORTER must be otlp, console or none.")
    capture = variables.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    collector = _read_collector(variables, warn) if "otlp" in exporters else None
    return ExportConfig(collector, "console" in exporters, capture.lower() in _CAPTURE_VALUES)


def _read_collector(variables: Mapping[str, str], warn: Callable[[str], None]) -> Collector:
    name, protocol = _otlp_variable(variables, "PROTOCOL")
    if (protocol := protocol.lower() or "http/protobuf") not in _DEFAULT_ENDPOINTS:
        raise UsageError(f"{name} must be http/protobuf or grpc.")
    grpc, default = protocol == "grpc", _DEFAULT_ENDPOINTS[protocol]
    name, endpoint = _otlp_variable(variables, "ENDPOINT")
    if not _is_address(endpoint := endpoint or default, grpc):
        raise UsageError(f"{name} must be an address such as {default}.")
    if not grpc and "_TRACES_" not in name:
        parts = urlsplit(endpoint)
        endpoint = parts._replace(path=f"{parts.path.rstrip('/')}/v1/traces").geturl()
    files = (
        _otlp_variable(variables, what)
        for what in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")
    )
    return Collector(
        endpoint,
        grpc,
        _timeout_seconds(variables, warn),
        _header_secrets(variables),
        _checked_tls_files(*files),
    )


def _otlp_variable(variables: Mapping[str, str], suffix: str) -> tuple[str, str]:
    """Return the name and value of the variable for traces, or else of the general one."""
    for_traces = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
    name = for_traces if for_traces in variables else f"OTEL_EXPORTER_OTLP_{suffix}"
    return name, variables.get(name, "")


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


def _timeout_seconds(variables: Mapping[str, str], warn: Callable[[str], None]) -> float:
    name, value = _otlp_variable(variables, "TIMEOUT")
    with suppress(ValueError):
        if (number := float(value or _DEFAULT_TIMEOUT_SECONDS) or math.inf) > 0:  # 0 is no limit
            return min(
                number if number < _MIN_TIMEOUT_MILLISECONDS else number / 1000,
                _MAX_TIMEOUT_SECONDS,
            )
    warn(f"{name} is ignored: it must be a number of milliseconds.")
    return _DEFAULT_TIMEOUT_SECONDS


def _header_secrets(variables: Mapping[str, str]) -> tuple[str, ...]:
    """Return the headers' values for masking, as the libraries quote them in errors."""
    name, headers = _otlp_variable(variables, "HEADERS")
    values: list[str] = []
    for header in filter(str.strip, headers.split(",")):
        if not (match := _HEADER.fullmatch(header)) or not unquote(match[1]).isprintable():
            raise UsageError(f"{name} must be like name=value,other=value.")
        values += [match[1].strip(), unquote(match[1]).strip()]
    return tuple(values)


def _checked_tls_files(authority: _Variable, key: _Variable, certificate: _Variable) -> TlsFiles:
    """Load the files once as a check, because gRPC aborts the process on some bad ones."""
    # With no key file, the key is expected in the certificate's file.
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
