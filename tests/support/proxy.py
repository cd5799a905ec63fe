"""A loopback proxy that tunnels to the one port that it is given."""

import select
import socket
from base64 import b64encode
from contextlib import contextmanager

from tests.support.stand_ins import serving


@contextmanager
def tunnelling(port, login):
    tunnels = []

    def respond(request):
        if request.headers["Proxy-Authorization"] != f"Basic {b64encode(login.encode()).decode()}":
            return request.answer(407, "")
        tunnels.append(request.path)
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: request.connection, request.connection: upstream}
            while not request.server.closing.is_set():
                for end in select.select(list(other), [], [], 0.05)[0]:
                    if not (data := end.recv(65536)):
                        return None
                    other[end].sendall(data)
        return None

    with serving(respond) as url:
        yield url.removeprefix("http://"), tunnels
