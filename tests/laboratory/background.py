"""Background threads for the laboratory: customer traffic and log shipping."""

import random
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

import requests

REQUESTS_A_SECOND = 6


@contextmanager
def repeating(action, pause):
    def repeat():
        while not stop.wait(pause()):
            action()

    stop = threading.Event()
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def load(port, routes=("checkout",)):
    """Send requests at random times, none of which waits for another."""
    chance = random.Random()

    def visit():
        link = HTTPConnection("127.0.0.1", port, timeout=30)
        with closing(link), suppress(OSError, HTTPException):
            link.request("GET", f"/{chance.choice(routes)}/{chance.randint(1, 20)}")
            link.getresponse().read()

    return repeating(
        lambda: threading.Thread(target=visit, daemon=True).start(),
        lambda: chance.expovariate(REQUESTS_A_SECOND),
    )


def shipping(files, loki, tenant):
    """Tail (service, path) pairs into Loki. As by Promtail's default, each line is one entry."""
    sent = {path: 0 for _, path in files}

    def ship():
        for service, path in files:
            with path.open("rb") as file:
                file.seek(sent[path])
                whole = file.read().rpartition(b"\n")[0]
            if not whole:
                continue
            now = time.time_ns()
            values = [[str(now + n), line] for n, line in enumerate(whole.decode().split("\n"))]
            labels = {"job": service, "filename": str(path)}
            with suppress(requests.RequestException):  # the next round sends them again
                requests.post(
                    f"{loki}/loki/api/v1/push",
                    json={"streams": [{"stream": labels, "values": values}]},
                    headers={"X-Scope-OrgID": tenant},
                    timeout=10,
                ).raise_for_status()
                sent[path] += len(whole) + 1

    return repeating(ship, lambda: 1)
