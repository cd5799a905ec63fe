"""Starts one copy of the stack with a Prometheus of its own, and breaks it on request."""

import json
import os
import pwd
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg2
import requests

from tests.laboratory.background import load, shipping
from tests.laboratory.stack import configs
from tests.laboratory.stack.faults import FAULTS
from tests.laboratory.stack.processes import Processes, environment, reserve_port
from tests.support import servers

APPLICATIONS = tuple(configs.ROUTES.values())
PROGRAMS = (
    *("initdb", "postgres", "redis-server", "nginx", "prometheus"),
    *configs.EXPORTERS.values(),
)


class Stack:
    def __init__(self, folder, cleanup):
        self.folder, self._cleanup = folder, cleanup
        names = ("postgresql", "redis", "nginx", "prometheus", "unused", *APPLICATIONS)
        self.ports = {name: reserve_port(cleanup) for name in names}
        self.prometheus = f"http://127.0.0.1:{self.ports['prometheus']}"
        self.processes = Processes(folder)
        self.log_folder = folder / "logs"
        (self.log_folder / "access").mkdir(parents=True)
        self._faults = ExitStack()

    @property
    def logs(self):
        """Pairs of a service and a file. nginx has two of one name, as --from goes by the name."""
        return [(path.stem, path) for path in sorted(self.log_folder.rglob("*.log"))]

    def inject(self, fault):
        """Mend any other fault, and start this one. Return the fact to be named, if any."""
        self.mend()
        return self._faults.enter_context(FAULTS[fault](self))

    def mend(self):
        self._faults.close()

    def connect(self, user, database="market"):
        address = {"hostaddr": "127.0.0.1", "port": self.ports["postgresql"], "sslmode": "disable"}
        return psycopg2.connect(user=user, dbname=database, **address)

    def start_postgres(self):
        # Postgres refuses to run as root, and no other user may enter root's pytest folder.
        home = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="laboratory-postgres-")))
        self._cleanup.callback(self.processes.stop_all)
        owner = {"cwd": home}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(home, nobody.pw_uid, nobody.pw_gid)
            owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        create = [servers.find("initdb"), "--no-sync", "--auth=trust", "--username=postgres", home]
        done = subprocess.run(create, env=environment(), capture_output=True, text=True, **owner)
        if done.returncode:
            raise RuntimeError(f"initdb failed:\n{done.stderr}")
        with (home / "postgresql.conf").open("a") as settings:
            settings.write(configs.postgres(self.ports["postgresql"]))
        command, log = [servers.find("postgres"), "-D", home], self.log_folder / "postgresql.log"
        self.processes.start("postgresql", command, log, ending=signal.SIGQUIT, **owner)
        # Trying to connect would put "FATAL: the database system is starting up" in its log.
        self.processes.wait_for("postgresql", lambda: "ready to accept" in log.read_text())
        for database, statements in (("postgres", configs.ROLES), ("market", [configs.TABLES])):
            with closing(self.connect("postgres", database)) as connection:
                connection.autocommit = True
                for statement in statements:
                    connection.cursor().execute(statement)

    def start_redis(self):
        data = self.folder / "redis"
        data.mkdir(exist_ok=True)
        (self.folder / "redis.conf").write_text(configs.redis(self.ports["redis"], data))
        command = [servers.find("redis-server"), "redis.conf"]
        self.processes.start("redis", command, self.log_folder / "redis.log")
        self.await_port("redis")

    def start_application(self, name, **env):
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        command, log = [sys.executable, "-m", "market", name], self.log_folder / f"{name}.log"
        self.processes.start(name, command, log, env=env | {"PYTHONPATH": os.pathsep.join(paths)})

    def restart_application(self, name, **env):
        self.processes.stop(name)
        self.start_application(name, **env)
        self.await_port(name)

    def configure_nginx(self, text):
        """Start nginx with these settings, or reload it the way Debian's service does."""
        (self.folder / "nginx.conf").write_text(text)
        log = self.log_folder / "nginx.log"
        command = [servers.find("nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", log]
        if "nginx" in self.processes:
            reload = [*command, "-s", "reload"]
            subprocess.run(reload, env=environment(), capture_output=True, check=True)
        else:
            self.processes.start("nginx", command, log, ending=signal.SIGTERM)
            self.await_port("nginx")

    def start_monitoring(self, scrape_seconds):
        ports = {job: reserve_port(self._cleanup) for job in configs.EXPORTERS}
        flags = configs.exporter_flags(self.ports)
        (self.folder / "blackbox.yml").write_text(json.dumps(configs.BLACKBOX))
        source = f"prometheus@127.0.0.1:{self.ports['postgresql']}/market?sslmode=disable"
        for job, program in configs.EXPORTERS.items():
            command = [servers.find(program), f"--web.listen-address=127.0.0.1:{ports[job]}"]
            log, env = self.folder / f"{program}.log", {"DATA_SOURCE_NAME": f"postgres://{source}"}
            self.processes.start(program, [*command, *flags[job]], log, env=env)
        for job, program in configs.EXPORTERS.items():
            self.await_port(program, ports[job])
        config = configs.prometheus(self.ports, ports, scrape_seconds)
        (self.folder / "prometheus.yml").write_text(json.dumps(config))
        command = [servers.find("prometheus"), "--config.file=prometheus.yml"]
        command += [f"--web.listen-address=127.0.0.1:{self.ports['prometheus']}"]
        command += ["--storage.tsdb.path=data"]
        self.processes.start("prometheus", command, self.folder / "prometheus.log")

    def await_port(self, name, port=None):
        def listens():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", port or self.ports[name]))

        self.processes.wait_for(name, listens)

    def await_scrapes(self):
        """Wait until every target is scraped, which is some seconds after Prometheus starts."""
        # The prober is scraped once for each route, and not for itself.
        targets = len(APPLICATIONS) + len(configs.EXPORTERS) - 1 + len(configs.ROUTES)

        def scraped():
            with suppress(requests.RequestException):
                return len(self.query("up == 1")) == targets

        self.processes.wait_for("prometheus", scraped)

    def query(self, promql, at=None):
        """Return the values of an instant query."""
        parameters = {"query": promql, "time": at}
        answer = requests.get(f"{self.prometheus}/api/v1/query", parameters, timeout=60)
        answer.raise_for_status()
        return [float(series["value"][1]) for series in answer.json()["data"]["result"]]


@contextmanager
def stack(folder, *, loki=None, tenant=None, scrape_seconds=3, volume=None):
    """Start the stack, and yield once it is under load. Scrapes begin some seconds later.

    `volume` is a folder on a small file system, for Redis to keep its snapshots on.
    """
    for program in PROGRAMS:
        servers.required(program)
    with ExitStack() as cleanup:
        lab = Stack(folder, cleanup)
        (folder / "ports.json").write_text(json.dumps(lab.ports))
        if volume:
            data = cleanup.enter_context(TemporaryDirectory(prefix="redis-", dir=volume))
            (folder / "redis").symlink_to(Path(data).resolve())
        lab.start_postgres()
        lab.start_redis()
        for name in APPLICATIONS:
            lab.start_application(name)
        for name in APPLICATIONS:
            lab.await_port(name)
        lab.configure_nginx(configs.nginx(lab.ports, lab.log_folder))
        cleanup.enter_context(load(lab.ports["nginx"], tuple(configs.ROUTES)))
        lab.start_monitoring(scrape_seconds)
        if loki:
            cleanup.enter_context(shipping(lab.logs, loki, tenant))
        cleanup.callback(lab.mend)
        yield lab
