"""Names the cause of a request that got no whole answer."""

import socket
import ssl
from collections.abc import Callable
from http.client import IncompleteRead

import requests


def was_dropped(error: BaseException) -> bool:
    return isinstance(_root(error), ConnectionResetError | ConnectionAbortedError | BrokenPipeError)


def cause_and_fix(
    error: BaseException, check: Callable[[str], str], quote: Callable[[str], str]
) -> tuple[str, str]:
    """`check` says where a setting is changed."""
    proxied = isinstance(error, requests.exceptions.ProxyError)
    address = f"{check('proxy')}, or HTTPS_PROXY" if proxied else check("url")
    if isinstance(error, requests.exceptions.ContentDecodingError):
        return "its compressed answer is damaged", "Check any proxy in between."
    if isinstance(error, requests.exceptions.InvalidSchema):
        return "the proxy is not an HTTP one", f"{check('proxy')}, or HTTPS_PROXY and ALL_PROXY."
    match root := _root(error):
        case ConnectionRefusedError():
            return "the connection was refused", f"{address}, and that the server is running."
        case socket.gaierror():
            return "the host name is unknown", f"{address}, and your VPN."
        case TimeoutError():
            step = "TLS handshake" if "handshake" in str(root) else "connection"
            return f"the {step} timed out", f"{address}, and your VPN."
        case ssl.SSLCertVerificationError():
            cause = f"its certificate is not trusted ({quote(root.verify_message)})"
            return cause, f"{check('ca_file')}: it names your CA's certificate."
        case ssl.SSLError():
            return _tls_failure(str(root), address, check)
        case IncompleteRead():
            return "the connection broke before the answer's end", "Try again, or see its logs."
    fix = f"{address}, and that the server is running."
    request = getattr(error, "request", None)
    if was_dropped(error) and request and request.url.startswith("https:"):
        # Under TLS 1.3 a reset can overtake the alert that asks for a certificate.
        fix += f" It may want a client certificate. {check('cert_file')}."
    return f"the connection broke ({quote(str(root) or repr(root))})", fix


def _tls_failure(said: str, address: str, check: Callable[[str], str]) -> tuple[str, str]:
    if "CERTIFICATE" in said or "UNKNOWN_CA" in said:
        return "it wants a client certificate that it trusts", f"{check('cert_file')}."
    if "HANDSHAKE_FAILURE" in said or "EOF" in said:
        return "it broke off TLS", f"It may want a client certificate. {check('cert_file')}."
    return "TLS failed", f"{address}: should it be http://?"


def _root(error: BaseException) -> BaseException:
    # urllib3 wraps some errors without raising them, so their cause is only an argument.
    wrapped = (argument for argument in error.args if isinstance(argument, BaseException))
    inner = error.__cause__ or error.__context__ or next(wrapped, None)
    return _root(inner) if inner else error
