"""Runs the application that is named."""

import json
import logging
import resource
import sys
from pathlib import Path

from prometheus_client import Info
from shop.web import Server

from .services import SERVICES, VERSION

OPEN_FILES = 256

name = sys.argv[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s [%(name)s] %(message)s")
ports = json.loads(Path("ports.json").read_text())
Info("app", "The running release.").info({"version": VERSION})
server = Server(ports[name], SERVICES[name](ports))
logging.getLogger(name).info("Version %s is listening on port %d", VERSION, ports[name])
server.serve_forever()
