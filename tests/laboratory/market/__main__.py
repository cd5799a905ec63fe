"""Runs the application that is named."""

import json
import logging
import sys
from pathlib import Path

from prometheus_client import Info
from shop.web import Server

from .services import SERVICES

VERSION = "2.3.0"

name = sys.argv[1]
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s [%(name)s] %(message)s")
ports = json.loads(Path("ports.json").read_text())
Info("app", "The running release.").info({"version": VERSION})
server = Server(ports[name], SERVICES[name](ports))
logging.getLogger(name).info("Version %s is listening on port %d", VERSION, ports[name])
server.serve_forever()
