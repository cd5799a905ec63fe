"""Sends one query through the real HTTP stack."""

from opsagent.domain.events import Context
from opsagent.http.client import HttpClient, query_api
from opsagent.settings.connections import ServerSettings
from opsagent.util.concurrency import Deadline

FINE = {"status": "success", "data": ["fine"]}


def server_at(url, **settings):
    return HttpClient("Prometheus", ServerSettings(url=url, **settings), str)


def ask(server, path="/api/v1/labels", context=None, **params):
    _, payload = query_api(server, path, params, context or Context("task", Deadline(30)))
    return payload["data"]


def in_turn(*answers):
    """Return a investigator that repeats its last answer, and the list of requests that it saw."""
    seen = []

    def respond(request):
        length = int(request.headers.get("Content-Length", 0))
        request.form = request.rfile.read(length).decode()
        seen.append(request)
        status, body, *headers = answers[min(len(seen), len(answers)) - 1]
        if status:
            request.answer(status, body, **dict(*headers))

    return respond, seen
