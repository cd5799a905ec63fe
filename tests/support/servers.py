"""Real servers of metrics, logs and alerts, on free loopback ports."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
import requests

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def find(program):
    # Debian keeps nginx off an ordinary user's PATH, and Postgres off everyone's.
    postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    elsewhere = os.pathsep.join(map(str, [TOOLS, "/usr/sbin", *postgres]))
    return shutil.which(program) or shutil.which(program, path=elsewhere)


def required(program):
    if path := find(program):
        return path
    problem = f"{program} is not installed, so this was NOT TESTED; see docs/development.md"
    return pytest.fail(problem) if os.environ.get("CI") else pytest.skip(problem)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@cache
def _tether(signal="KILL"):
    """Return a command prefix that ends a server when pytest is killed, where Linux allows it."""
    words = ["setpriv", "--pdeathsig", signal]
    works = find("setpriv") and not subprocess.run([*words, "true"], capture_output=True).returncode
    return words if works else []


@contextmanager
def alertmanager(folder, config, port=None):
    """Run Alertmanager outside any cluster, with `config` as its alertmanager.yml."""
    address = f"127.0.0.1:{port or free_port()}"
    (folder / "alertmanager.yml").write_text(json.dumps(config))
    command = [
        required("prometheus-alertmanager"),
        "--config.file=alertmanager.yml",
        "--storage.path=silences",
        "--cluster.listen-address=",
        f"--web.listen-address={address}",
    ]
    with running(command, f"http://{address}/-/ready", folder):
        yield f"http://{address}"


@contextmanager
def started(command, log):
    """Run a program in the folder of its log."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*_tether(), *command], stdout=output, stderr=output, cwd=log.parent
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def running(command, ready_url, folder):
    log = folder / "server.log"
    with started(command, log) as process:
        give_up = time.monotonic() + 120
        while True:
            with suppress(requests.RequestException):
                if requests.get(ready_url, timeout=2).ok:
                    break
            if process.poll() is not None or time.monotonic() > give_up:
                pytest.fail(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield


@contextmanager
def prometheus(folder, expositions, *flags):
    """Run Prometheus, back-filled from OpenMetrics texts."""
    binary, promtool = required("prometheus"), required("promtool")
    data, text = folder / "data", folder / "samples.txt"
    for exposition in expositions:
        text.write_text(exposition)
        load = [promtool, "tsdb", "create-blocks-from", "openmetrics", text, data]
        loaded = subprocess.run(load, capture_output=True, text=True)
        assert loaded.returncode == 0, loaded.stderr
    (folder / "prometheus.yml").write_text("{}")
    address = f"127.0.0.1:{free_port()}"
    command = [binary, "--config.file=prometheus.yml", f"--storage.tsdb.path={data}"]
    command += ["--storage.tsdb.retention.time=100y", f"--web.listen-address={address}", *flags]
    with running(command, f"http://{address}/-/ready", folder):
        yield f"http://{address}"


@contextmanager
def receiver(folder, program, *flags, rules=()):
    """Run an empty Prometheus, VictoriaMetrics or Cortex that takes remote writes, oldest first."""
    if program in ("prometheus3", "cortex") and not find(program):
        pytest.skip(f"no {program} on PATH")
    port = free_port()
    address = f"127.0.0.1:{port}"
    if program == "victoria-metrics":
        options = [f"-httpListenAddr={address}", "-retentionPeriod=100y", "-storageDataPath=data"]
        ready = "health"
    elif program == "cortex":
        options, ready = _cortex_options(port), "ready"
    else:
        groups = [{"name": "team", "interval": "1y", "rules": rules}]
        (folder / "rules.yml").write_text(json.dumps({"groups": groups}))
        (folder / "prometheus.yml").write_text(
            json.dumps({"rule_files": ["rules.yml"] if rules else []})
        )
        options = ["--config.file=prometheus.yml", f"--web.listen-address={address}"]
        options += ["--storage.tsdb.path=data", "--storage.tsdb.retention.time=100y"]
        options += ["--web.enable-remote-write-receiver", "--enable-feature=native-histograms"]
        # Everything stays in memory, so that no compaction runs beside the tests.
        options += [f"--storage.tsdb.{end}-block-duration=10y" for end in ("min", "max")]
        ready = "-/ready"
    with running([required(program), *options, *flags], f"http://{address}/{ready}", folder):
        yield f"http://{address}"


def _cortex_options(port):
    """Return flags for one process with no tenants, which serves Prometheus's API at its root."""
    grpc_port = free_port()
    settings = {
        "auth.enabled": "false",
        "http.prometheus-http-prefix": "",
        "server.http-listen-address": "127.0.0.1",
        "server.http-listen-port": port,
        "server.grpc-listen-address": "127.0.0.1",
        "server.grpc-listen-port": grpc_port,
        "server.grpc-max-recv-msg-size-bytes": 10**9,
        "querier.store-gateway-addresses": f"127.0.0.1:{grpc_port}",
        "ring.store": "inmemory",
        "distributor.replication-factor": 1,
        "distributor.ingestion-rate-limit": 10**9,
        "distributor.ingestion-burst-size": 10**9,
        "ingester.lifecycler.addr": "127.0.0.1",
        "ingester.min-ready-duration": "0s",
        "frontend.instance-addr": "127.0.0.1",
        "name-validation-scheme": "utf8",
        "blocks-storage.backend": "filesystem",
        "blocks-storage.filesystem.dir": "blocks",
        "blocks-storage.tsdb.block-ranges-period": "87600h",
        "blocks-storage.tsdb.enable-native-histograms": "true",
        "ruler-storage.backend": "local",
        "ruler-storage.local.directory": "rules",
        "target": "distributor,ingester,querier,query-frontend,store-gateway",
    }
    return [f"-{name}={value}" for name, value in settings.items()]


def on_loopback(port):
    """Return the `server` settings that Loki and Tempo share."""
    return {
        "http_listen_address": "127.0.0.1",
        "http_listen_port": port,
        "grpc_listen_address": "127.0.0.1",
        "grpc_listen_port": free_port(),
        "log_level": "error",
    }


@cache
def is_loki_2():
    """A build from source states no version, so look for a flag that came with Loki 3."""
    flags = subprocess.run([find("loki"), "-help"], capture_output=True, text=True)
    return "discover-service-name" not in flags.stdout + flags.stderr


@contextmanager
def loki(folder, *, tenants=False, **limits):
    """Run a Loki that takes back-dated lines, with the default query limits unless given."""
    if not (binary := find("loki")):
        pytest.skip("no loki on PATH; recorded answers stand in for it")
    port, never = free_port(), "87600h"
    index = {"prefix": "index_", "period": "24h"}
    schema = {"store": "tsdb", "object_store": "filesystem", "schema": "v13", "index": index}
    config = {
        "auth_enabled": tenants,
        "analytics": {"reporting_enabled": False},
        "server": on_loopback(port),
        "common": {
            "instance_addr": "127.0.0.1",
            "path_prefix": str(folder),
            "replication_factor": 1,
            "ring": {"kvstore": {"store": "inmemory"}},
            "storage": {
                "filesystem": {f"{n}_directory": str(folder / n) for n in ("chunks", "rules")}
            },
        },
        "schema_config": {"configs": [{"from": "2015-01-01", **schema}]},
        # Old lines stay in the ingester, where they can be queried at once.
        "ingester": {
            "max_chunk_age": never,
            "chunk_idle_period": never,
            "lifecycler": {"min_ready_duration": "0s"},
            "wal": {"enabled": False},
        },
        "querier": {"query_ingesters_within": "0s"},
        "limits_config": {
            "reject_old_samples": False,
            "ingestion_rate_mb": 1000,
            "ingestion_burst_size_mb": 1000,
            "per_stream_rate_limit": "1GB",
            "per_stream_rate_limit_burst": "1GB",
            "shard_streams": {"enabled": False},
            **limits,
        },
    }
    if is_loki_2():
        config["schema_config"]["configs"][0]["schema"] = "v12"
        config["limits_config"].pop("discover_service_name", None)
    (folder / "loki.yaml").write_text(json.dumps(config))
    url = f"http://127.0.0.1:{port}"
    with running([binary, "-config.file=loki.yaml"], f"{url}/ready", folder):
        yield url


def push(url, lines, label="app", tenant=None, **other_labels):
    lines = sorted(lines, key=lambda line: line.time)
    for start in range(0, len(lines), 2000):
        values = defaultdict(list)
        for line in lines[start : start + 2000]:
            values[line.service].append([str(round(line.time * 1e6) * 1000), line.text])
        streams = [
            {"stream": {label: service, **other_labels}, "values": entries}
            for service, entries in values.items()
        ]
        answer = requests.post(
            f"{url}/loki/api/v1/push",
            json={"streams": streams},
            headers={"X-Scope-OrgID": tenant},
            timeout=60,
        )
        assert answer.ok, answer.text
