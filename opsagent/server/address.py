"""Where the server listens."""

import errno
import os
import socket
from ipaddress import ip_address

from opsagent.errors import UsageError
from opsagent.util.text import one_line


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise UsageError(
            f"--host {one_line(host, 60)!r} is no address.",
            "Give one such as 127.0.0.1 or 0.0.0.0, and the port with --port.",
        ) from None
    # Of a name's addresses, IPv4 comes first: more clients try it.
    family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    if not (has_token or is_loopback(str(address[0]))):
        raise UsageError(
            f"Other machines could reach {host}, and no token is set.",
            "Set OPSAGENT_SERVER_TOKEN to a long random text, or leave out --host.",
        )
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except OSError as error:
        fix = "Give --host an address of this machine, and a --port that you may use."
        if error.errno == errno.EADDRINUSE:
            fix = "Stop what uses that port, or give another --port; 0 picks a free one."
        why = os.strerror(error.errno) if error.errno else error
        raise UsageError(f"Cannot listen on {host}, port {port}: {why}.", fix) from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
