"""Exporters that say that they could not read a part of their server."""

from functools import partial

import numpy as np
import pytest

from tests.support.scenes import Scenes

SCENES = Scenes()
MYSQL = {"job": "mysql", "instance": "10.0.0.3:9104"}
POSTGRES = {"job": "postgres", "instance": "10.0.0.4:9187"}
NODE = {"job": "node", "instance": "vm1:9100"}
REPLICATION = "The exporter of mysql could not read whether replication runs or lags"


def scene(name, write, **arguments):
    @SCENES.add(name, scrape=60)
    def with_api(out, step):
        labels = {"job": "api", "instance": "10.0.0.2:8000", "code": "200"}
        out.requests("http_request_duration_seconds", labels, 40, 0.1)
        write(out, **{k: step(*v) if isinstance(v, tuple) else v for k, v in arguments.items()})


def mysql_84(out, *, read_only=0, begin=0, up=1, collector="slave_status", **commands):
    """MySQL 8.4 through mysqld_exporter 0.14, which fails on every scrape."""
    out.gauge("mysql_up", MYSQL, up)
    out.gauge("mysql_exporter_last_scrape_error", MYSQL, 1)
    errors = MYSQL | {"collector": f"collect.{collector}"}
    out.counter("mysql_exporter_scrape_errors_total", errors, up / out.step)
    out.gauge("mysql_global_variables_read_only", MYSQL, read_only)
    out.counter("mysql_global_status_questions", MYSQL, 2)
    out.counter("mysql_global_status_commands_total", MYSQL | {"command": "begin"}, begin)
    for command, count in ({"replica_start": 0, "replica_stop": 0, "reset": 0} | commands).items():
        out.gauge("mysql_global_status_commands_total", MYSQL | {"command": command}, count)


def newer_mysql(out, *, works, read_only=0, other_is_replica=False):
    for target, success, is_replica in [
        (MYSQL, works, read_only),
        *[(MYSQL | {"instance": "10.0.0.5:9104"}, 1, 1)] * other_is_replica,
    ]:
        out.gauge("mysql_up", target, 1)
        out.gauge("mysql_global_variables_read_only", target, is_replica)
        labels = target | {"collector": "collect.slave_status"}
        out.gauge("mysql_exporter_collector_success", labels, success)


def postgres(out, *, error=0, collector="locks", works=1):
    out.gauge("pg_up", POSTGRES, 1)
    out.gauge("pg_exporter_last_scrape_error", POSTGRES, error)
    out.gauge("pg_scrape_collector_success", POSTGRES | {"collector": collector}, works)


def sessions(out, *, backends, seen, locks=0):
    """Without pg_monitor, postgres_exporter 0.11 reports no error and sees its own two sessions."""
    postgres(out)
    out.gauge("pg_settings_max_connections", POSTGRES, 100)
    out.gauge("pg_stat_database_numbackends", POSTGRES | {"datname": "shop"}, backends)
    out.gauge("pg_stat_activity_count", POSTGRES | {"state": "idle"}, seen)
    out.gauge("pg_locks_count", POSTGRES | {"mode": "accessexclusivelock"}, locks)


def node(out, *, collector, works):
    out.gauge("node_memory_MemAvailable_bytes", NODE, 5e9)
    out.gauge("node_memory_MemTotal_bytes", NODE, 8e9)
    out.gauge("node_scrape_collector_success", NODE | {"collector": collector}, works)


def fails_for(out, *, scrapes, late):
    postgres(out, works=(np.cumsum(late) > scrapes) | (late == 0))


def restarted_earlier(out):
    mysql_84(out, up=1.0 * (abs(np.arange(len(out.times)) - 55) > 4))


scene("no replica", mysql_84)
scene("no replica, restarted earlier", restarted_earlier)
scene("told to replicate", mysql_84, replica_start=1)
scene("read-only", mysql_84, read_only=1)
scene("applies transactions", mysql_84, begin=20)
scene("unread collector of a replica", mysql_84, replica_start=1, collector="binlog_size")
scene("stop replica", mysql_84, replica_start=1, replica_stop=(0, 1), begin=(20, 0))
scene("stop and start", mysql_84, replica_start=(1, 2), replica_stop=(0, 1))
scene("promoted", mysql_84, replica_start=1, replica_stop=(0, 1), reset=(0, 1))
scene("replica is read", newer_mysql, works=1, read_only=1)
scene("replica lacks a grant", newer_mysql, works=0, read_only=1)
scene("primary lacks a grant", newer_mysql, works=0, other_is_replica=True)
scene("grant is revoked", newer_mysql, works=(1, 0))
scene("a query always fails", postgres, error=1)
scene("a query begins to fail", postgres, error=(0, 1))
scene("unread collector begins to fail", postgres, collector="stat_bgwriter", works=(1, 0))
scene("one scrape fails", fails_for, scrapes=1, late=(0, 1))
scene("ten scrapes fail", fails_for, scrapes=10, late=(0, 1))
scene("sessions are seen", sessions, backends=20, seen=19, locks=(0, 1))
scene("sessions are hidden", sessions, backends=20, seen=2)
scene("hidden sessions come", sessions, backends=(2, 9), seen=2)
scene("hidden sessions beside a lock", sessions, backends=20, seen=2, locks=(0, 1))
scene("absent hardware", node, collector="infiniband", works=0)
scene("volumes were never read", node, collector="filesystem", works=0)
scene("volumes are read no more", node, collector="filesystem", works=(1, 0))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), "prometheus") as url:
        yield url


@pytest.fixture
def ask(investigate, server):
    run = partial(investigate, "what broke?", "--prometheus", server)
    return lambda name, *flags: run("--at", SCENES.onset(name), *flags)


@pytest.mark.parametrize(
    ("name", "verdict", "says"),
    [
        ("no replica", "healthy", REPLICATION),
        ("told to replicate", "inconclusive", "use mysqld_exporter 0.16 or later"),
        ("read-only", "inconclusive", REPLICATION),
        ("applies transactions", "inconclusive", REPLICATION),
        ("unread collector of a replica", "healthy", None),
        ("stop and start", "inconclusive", REPLICATION),
        ("promoted", "inconclusive", REPLICATION),
        ("replica is read", "healthy", None),
        ("replica lacks a grant", "inconclusive", "REPLICATION CLIENT"),
        ("primary lacks a grant", "healthy", REPLICATION),
        ("grant is revoked", "inconclusive", REPLICATION),
        ("a query always fails", "healthy", "one of its queries"),
        ("a query begins to fail", "inconclusive", "one of its queries"),
        ("unread collector begins to fail", "healthy", None),
        ("one scrape fails", "healthy", None),
        ("ten scrapes fail", "inconclusive", "(collector locks)"),
        ("sessions are seen", "healthy", None),
        ("sessions are hidden", "healthy", "Grant its user the role pg_monitor"),
        ("hidden sessions come", "healthy", "Grant its user the role pg_monitor"),
        ("hidden sessions beside a lock", "inconclusive", "other users' lock waits"),
        ("absent hardware", "healthy", None),
        ("volumes were never read", "healthy", "(collector filesystem)"),
        ("volumes are read no more", "inconclusive", "(collector filesystem)"),
    ],
)
def test_a_failed_collector_rules_out_healthy_only_if_it_could_matter(ask, name, verdict, says):
    report = ask(name).report

    gaps = [gap["text"] for gap in report["gaps"] if gap["text"].startswith("The exporter of")]
    assert (report["verdict"], report["degraded"]) == (verdict, False)
    assert [says in text for text in gaps] == ([True] if says else [])
    assert verdict == "healthy" or says in report["summary"]


def test_a_collector_did_not_work_while_its_server_was_down(ask):
    gaps = ask("no replica, restarted earlier").report["gaps"]

    assert [gap["blind"] for gap in gaps if REPLICATION in gap["text"]] == [False]


def test_an_unread_replica_does_not_hold_up_another_service(ask):
    assert ask("told to replicate", "--service", "api").report["verdict"] == "healthy"


def test_a_check_can_be_turned_off(ask, home):
    (home / "config.toml").write_text("[catalogue.mysql.collectors.replication]\nenabled = false")

    assert ask("told to replicate").report["verdict"] == "healthy"


def test_stop_replica_shows_without_the_replica_s_status(ask):
    run = ask("stop replica")

    assert (run.report["verdict"], run.cause) == ("incident", ("mysql", "queue-lag"))
    assert "replication stopped" in run.report["summary"]
