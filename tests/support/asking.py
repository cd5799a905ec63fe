"""Sends one request to a server through the real HTTP stack."""

from opsagent.domain.events import Context
from opsagent.http.client import HttpClient, TaskSession
from opsagent.settings.connections import ServerSettings
from opsagent.util.concurrency import Deadline

FINE = {"status": "success", "data": ["fine"]}


def server_at(url, **settings):
    return HttpClient("Prometheus", ServerSettings(url=url, **settings), str)


def ask(server, path="/api/v1/labels", context=None, **params):
    session = TaskSession(server, context or Context("task", Deadline(30)))
    return session.request("GET", server.address + path, params=params).json()["data"]


def in_turn(*answers):
    """Return a responder that gives the answers in order, repeating the last, and its requests."""
    seen = []

    def respond(request):
        length = int(request.headers.get("Content-Length", 0))
        request.form = request.rfile.read(length).decode()
        seen.append(request)
        status, body, *headers = answers[min(len(seen), len(answers)) - 1]
        if status:
            request.answer(status, body, **dict(*headers))

    return respond, seen
