"""Loopback HTTP servers: scripted faults, and a replay of what a real Loki answered."""

import gzip
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(OSError):
            self.server.respond(self)

    do_POST = do_CONNECT = do_GET

    def answer(self, status, body, **headers):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def hang(self):
        self.server.closing.wait(60)

    def drip(self, opening):
        self.wfile.write(opening)
        for _ in range(1200):
            if self.server.closing.wait(0.05):
                return
            self.wfile.write(b"x")

    def log_message(self, *args):
        pass


@contextmanager
def serving(respond, tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Request)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.respond, server.closing = respond, threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()


@contextmanager
def meddling(upstream, meddle):
    """Relays to a real server. `meddle(request, body)` may change the answer, or hold it up."""

    def relay(request):
        answer = requests.get(upstream + request.path, timeout=60)
        meddle(request, body := answer.json())
        request.answer(answer.status_code, body)

    with serving(relay) as url:
        yield url


@contextmanager
def recording(upstream, path):
    answers = {}

    def relay(request):
        answer = requests.get(upstream + request.path, timeout=60).json()
        if isinstance(answer.get("data"), dict):
            answer["data"].pop("stats", None)
        answers[request.path] = answer
        request.answer(200, answer)

    with serving(relay) as url:
        yield url
    path.write_bytes(gzip.compress(json.dumps(answers, sort_keys=True).encode(), mtime=0))


@contextmanager
def replaying(path):
    answers, unknown = json.loads(gzip.decompress(path.read_bytes())), []

    def replay(request):
        if request.path in answers:
            request.answer(200, answers[request.path])
        else:
            unknown.append(request.path)
            request.answer(500, "not recorded")

    with serving(replay) as url:
        yield url
    assert not unknown, "The queries changed; run `make record-loki` with a real loki on PATH."
