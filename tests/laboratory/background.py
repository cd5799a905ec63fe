"""Background threads for the shop: customer traffic and log shipping."""

import random
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

import requests

REQUESTS_A_SECOND = 6


@contextmanager
def _repeating(action, pause):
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


def load(port):
    """Send requests at random times, none of which waits for another."""
    chance = random.Random()

    def visit():
        link = HTTPConnection("127.0.0.1", port, timeout=30)
        with closing(link), suppress(OSError, HTTPException):
            link.request("GET", f"/checkout/{chance.randint(1, 20)}")
            link.getresponse().read()

    return _repeating(
        lambda: threading.Thread(target=visit, daemon=True).start(),
        lambda: chance.expovariate(REQUESTS_A_SECOND),
    )


def shipping(files, loki, tenant):
    """Tail each service's log into Loki. As by Promtail's default, each line is one entry."""
    sent = dict.fromkeys(files, 0)

    def ship():
        for service, path in files.items():
            with path.open("rb") as file:
                file.seek(sent[service])
                whole = file.read().rpartition(b"\n")[0]
            if not whole:
                continue
            now = time.time_ns()
            values = [[str(now + n), line] for n, line in enumerate(whole.decode().split("\n"))]
            with suppress(requests.RequestException):  # the next round sends them again
                requests.post(
                    f"{loki}/loki/api/v1/push",
                    json={"streams": [{"stream": {"job": service}, "values": values}]},
                    headers={"X-Scope-OrgID": tenant},
                    timeout=10,
                ).raise_for_status()
                sent[service] += len(whole) + 1

    return _repeating(ship, lambda: 1)
