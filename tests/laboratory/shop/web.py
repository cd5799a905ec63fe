"""An HTTP server and client that export Prometheus metrics."""

import json
import logging
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, Histogram, generate_latest

BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
SERVED = Histogram(
    "http_server_request_duration_seconds",
    "Duration of HTTP server requests.",
    ["http_request_method", "http_route", "http_response_status_code"],
    buckets=BUCKETS,
)
SENT = Histogram(
    "http_client_request_duration_seconds",
    "Duration of HTTP client requests.",
    ["http_request_method", "server_address", "http_response_status_code", "error_type"],
    buckets=BUCKETS,
)
log = logging.getLogger("http")


class UpstreamError(Exception):
    pass


class Client:
    def __init__(self, ports):
        self._ports = ports

    def get(self, service, path):
        began, status, problem = time.monotonic(), "", ""
        try:
            with closing(HTTPConnection("127.0.0.1", self._ports[service], timeout=20)) as link:
                link.request("GET", path, headers={"Host": service})
                answer = link.getresponse()
                status, body = answer.status, answer.read()
            if status >= 400:
                problem = status
                raise UpstreamError(f"GET http://{service}{path} returned {status}")
            return json.loads(body)
        except OSError as error:
            problem = type(error).__name__
            raise UpstreamError(f"GET http://{service}{path} failed: {error}") from error
        finally:
            SENT.labels("GET", service, status, problem).observe(time.monotonic() - began)


class Server(ThreadingHTTPServer):
    """Answers GET /<route>/<item> with what `routes[route](item)` returns."""

    request_queue_size = 128

    def __init__(self, port, routes):
        super().__init__(("127.0.0.1", port), _Handler)
        self.routes = routes


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route, _, item = self.path.strip("/").partition("/")
        if route == "metrics":
            self._send(200, generate_latest(), CONTENT_TYPE_LATEST)
        elif route in self.server.routes and item.isdecimal():
            self._serve(route, int(item))
        else:
            self._send(404, b"{}")

    def _serve(self, route, item):
        began = time.monotonic()
        try:
            status, body = 200, self.server.routes[route](item)
        except Exception as error:
            log.exception("Exception on %s [GET]", self.path)
            status, body = 502 if isinstance(error, UpstreamError) else 500, {}
        self._send(status, json.dumps(body).encode())
        took = time.monotonic() - began
        SERVED.labels("GET", f"/{route}/{{item}}", status).observe(took)
        log.info("GET %s status=%d duration=%dms", self.path, status, took * 1000)

    def _send(self, status, body, content_type="application/json"):
        with suppress(ConnectionError):  # the caller gave up
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
