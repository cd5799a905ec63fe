"""MariaDB's own logs, in the words of version 10.11, and MySQL 8's slow log."""

# ruff: noqa: E501 - the lines are as the server wrote them

from datetime import UTC, datetime

import pytest

from opsagent.analysis.logs.events import read_events
from opsagent.domain.logs import LogLine
from tests.support import servers

ONSET = int(datetime(2026, 2, 10, 8, tzinfo=UTC).timestamp())  # MariaDB pads this hour with a space
BANNER = """\
mariadbd, Version: 10.11.19-MariaDB-0+deb12u1-log (Debian 12). started with:
Tcp port: 3306  Unix socket: /run/mysqld/mysqld.sock
Time\t\t    Id Command\tArgument
"""
MARIADB = """\
# User@Host: orders[orders] @  [127.0.0.1]
# Thread_id: 605  Schema: market  QC_hit: No
# Query_time: 2.007255  Lock_time: 0.000147  Rows_sent: 1  Rows_examined: 1
# Rows_affected: 0  Bytes_sent: 63
use `market`;
SET timestamp={time};
SELECT count(*)
  FROM history
  WHERE product = 8;
"""
MYSQL = """\
# Time: 2026-02-10T08:00:00.123456Z
# User@Host: orders[orders] @  [10.0.0.2]  Id:   605
# Query_time: 2.007255  Lock_time: 0.000147 Rows_sent: 1  Rows_examined: 1
SET timestamp={time};
SELECT count(*) FROM history WHERE product = 8;
"""
STATEMENT = "SELECT count(*) FROM history WHERE product = 8;"
WAITER = """\
---TRANSACTION 1413, ACTIVE 4 sec starting index read
mysql tables in use 1, locked 1
LOCK WAIT 2 lock struct(s), heap size 1128, 1 row lock(s)
MariaDB thread id 852, OS thread handle 131747331139264, query id 4067 127.0.0.1 orders Updating
UPDATE stock SET units = units - 1 WHERE id = 5
------- TRX HAS BEEN WAITING {waited} FOR THIS LOCK TO BE GRANTED:
RECORD LOCKS space id 5 page no 3 n bits 320 index PRIMARY of table `market`.`stock` trx id 1413 lock_mode X locks rec but not gap waiting
------------------
"""
HOLDER = """\
---TRANSACTION 1189, ACTIVE {age} sec
2 lock struct(s), heap size 1128, {rows} row lock(s), undo log entries 20
MariaDB thread id {thread}, OS thread handle 140543565248192, query id 2752 127.0.0.1 reporting
"""
ABORTED = """0 [ERROR] Error running query, slave SQL thread aborted. Fix the problem, and restart the slave SQL thread with "SLAVE START". We stopped at log 'bin.000001' position 106937"""


def monitor(holders, waited="4214461 us", ending="FILE I/O\nEND OF INNODB MONITOR OUTPUT"):
    held = "".join(HOLDER.format(thread=t, age=age, rows=rows) for t, age, rows in holders)
    return f"0x77d2d2dfa6c0 INNODB MONITOR OUTPUT\n{WAITER.format(waited=waited)}{held}{ending}"


@pytest.fixture
def ask(investigate, tmp_path):
    def run(slow="", errors=()):
        (folder := tmp_path / "mysql").mkdir()
        notes = [(n, "0 [Note] InnoDB: Buffer pool(s) load completed") for n in (-3600, 600)]
        times = ((datetime.fromtimestamp(ONSET + n, UTC), s) for n, s in sorted([*notes, *errors]))
        lines = (f"{time:%F} {time.hour:2}:{time:%M:%S} {text}\n" for time, text in times)
        (folder / "error.log").write_text("".join(lines))
        (folder / "mariadb-slow.log").write_text(BANNER + slow)
        return investigate("what broke?", "--from", folder, "--at", ONSET, "--tz", "UTC")

    return run


@pytest.mark.parametrize("entry", [MARIADB, MYSQL], ids=["mariadb", "mysql"])
def test_slow_statements_are_quoted(ask, entry):
    run = ask("".join(entry.format(time=ONSET + n) for n in range(600)))

    assert (run.report["verdict"], run.cause) == ("incident", ("mysql", "latency"))
    assert STATEMENT in run.report["summary"]
    assert [fact["counts"]["count"] for fact in run.facts("mysql", "log-pattern")] == [600]


@pytest.mark.parametrize("every", [None, 30])
def test_no_slow_statements_or_the_usual_ones_are_healthy(ask, every):
    times = range(ONSET - 3600, ONSET + 600, every) if every else ()

    assert ask("".join(MARIADB.format(time=time) for time in times)).report["verdict"] == "healthy"


@pytest.mark.parametrize("entry", [MARIADB, MYSQL], ids=["mariadb", "mysql"])
def test_an_entry_that_was_shipped_line_by_line_is_one_event(entry):
    texts = [*entry.format(time=ONSET).splitlines(), "ERROR something else"]

    events = read_events(LogLine(ONSET + n / 1000, "db", text) for n, text in enumerate(texts))

    assert [e.message for e in events] == [f"Query_time: 2.007255 {STATEMENT}", "something else"]


def test_the_blocker_is_named(ask):
    run = ask(errors=[(n, monitor([(616, 34, 21)])) for n in range(0, 600, 15)])

    assert run.cause == ("mysql", "lock")
    assert "held by process 616" in run.report["summary"]
    now, then, _ = (action["text"] for action in run.report["actions"])
    assert "WHERE id = 616" in now
    assert "UPDATE stock SET units" in then


@pytest.mark.parametrize(
    ("report", "blockers"),
    [
        (monitor([(7, 1, 3), (8, 99, 0), (616, 34, 21)]), ["616"]),
        (monitor([(616, 34, 21)], "4 SEC"), ["616"]),
        (monitor([(7, 50, 3), (616, 34, 21)]), [""]),
        (monitor([(616, 34, 21)], ending=""), [""]),
        (monitor([(616, 34, 21)]).partition("\n")[2], [""]),
        (monitor([(616, 34, 21)], "214461 us"), []),
    ],
    ids=[
        "others-are-young-or-hold-nothing",
        "mysql",
        "two-could-be",
        "no-end",
        "no-start",
        "short-wait",
    ],
)
def test_a_blocker_is_named_only_if_no_other_can_be_it(report, blockers):
    events = read_events(LogLine(ONSET, "db", text) for text in report.splitlines())

    named = [event.detail.partition("lock: ")[2].partition(" ")[0] for event in events]
    assert named == blockers


@pytest.fixture
def ask_loki(investigate, loki):
    """Each line is a record of its own, and the waits come too late in a report for a sample."""

    def run(days, report_at):
        onset = ONSET + 86400 * days
        idle = "---TRANSACTION 421377028553136, not started\n0 lock struct(s), heap size 1128, 0 row lock(s)\n"
        lines = [
            LogLine(onset + at + n / 1e5, "mysql", text)
            for at in range(-3600, 600, 30)
            for n, text in enumerate(report_at(at).replace("\n", f"\n{idle * 60}", 1).splitlines())
        ]
        # Loki overlooks lines that are older than the first chunk of their stream.
        servers.push(loki, lines, scene=str(days))
        return investigate("what broke?", "--loki", loki, "--start", onset, "--end", onset + 600)

    return run


NO_WAITS = "0x77d2d2dfa6c0 INNODB MONITOR OUTPUT\nFILE I/O\nEND OF INNODB MONITOR OUTPUT"


@pytest.mark.parametrize(("days", "others"), [(-400, []), (-403, [(7, 50, 3)])], ids=["one", "two"])
def test_loki_names_the_blocker_if_only_one_can_be_it(ask_loki, days, others):
    locked = monitor([*others, (616, 34, 21)], "4 SEC")

    run = ask_loki(days, lambda at: locked if at >= 120 else NO_WAITS)

    assert run.cause == ("mysql", "lock")
    assert ("held by process 616" in run.report["summary"]) == (not others)
    assert [fact["counts"]["count"] for fact in run.facts("mysql", "log-pattern")] == [16]


def test_the_usual_lock_waits_in_loki_are_healthy(ask_loki):
    run = ask_loki(-406, lambda _: monitor([(616, 34, 21)], "4 SEC"))

    assert run.report["verdict"] == "healthy"


def test_one_line_that_replication_stopped_is_not_healthy(ask):
    run = ask(errors=[(0, ABORTED)])

    assert run.report["verdict"] != "healthy"
    assert run.cause == ("mysql", "queue-lag")
    assert "slave SQL thread aborted" in run.report["summary"]


def test_the_error_that_stopped_replication_is_quoted(ask):
    error = "6 [ERROR] Slave SQL: Error 'Table 'market.stock' doesn't exist' on query. Default database: 'market'."

    run = ask(errors=[(n, line) for n in range(0, 600, 5) for line in (error, ABORTED)])

    assert "doesn't exist" in run.report["summary"]


@pytest.mark.parametrize(
    "piece", ["# Time: 0.3s", "SET timestamp=1770000000;", "---TRANSACTION 12, ACTIVE 3 sec"]
)
def test_a_piece_of_a_record_hides_no_later_line(piece):
    texts = [piece, '{"level":"error","msg":"could not save"}', *["saved nothing"] * 20]

    events = read_events(LogLine(ONSET + n, "api", text) for n, text in enumerate(texts))

    assert [event.message for event in events] == ["could not save", *["saved nothing"] * 19]


def test_the_monitor_s_headings_are_no_errors():
    report = monitor([], "9 us", "LATEST FOREIGN KEY ERROR\nLOG\nEND OF INNODB MONITOR OUTPUT")

    assert not read_events(LogLine(ONSET, "db", text) for text in report.splitlines())
