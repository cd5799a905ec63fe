"""Runs the service that is named, until its standard input closes."""

import json
import logging
import sys
import threading
from pathlib import Path

from .services import SERVICES
from .web import Client, Server

name = sys.argv[1]
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s [%(name)s] %(message)s")
ports = json.loads(Path("ports.json").read_text())
server = Server(ports[name], SERVICES[name](Client(ports)))
threading.Thread(target=server.serve_forever, daemon=True).start()
logging.getLogger(name).info("Listening on port %d", ports[name])
sys.stdin.read()
