import gzip
import io
import json
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import requests

from opsagent.domain.logs import LineFilter, LogLine
from opsagent.sources.files.detect import open_files
from opsagent.util.units import Span
from tests.support import servers

NOON, ISO = 1770724800, "2026-02-10T12:00:00Z"
TRACE = "ERROR boom\njava.io.IOException: closed\n\tat a.B.c(B.java:1)"


@pytest.mark.parametrize(
    ("line", "service", "text"),
    [
        ("2026-02-10T12:00:00.000000000Z \tat a.B", "api", "\tat a.B"),
        ("2026-02-10 13:00:00,000 +0100 INFO up", "api", "INFO up"),
        ("2026/02/10 12:00:00 [error] 7#7: down", "api", "[error] 7#7: down"),
        (f"{ISO}\tERROR\tdown", "api", None),
        ("2026-02-10 12:00:00      ERROR down", "api", "ERROR down"),
        ("2026-02-10 12:00:00 2026 rows", "api", "2026 rows"),
        ("2026-02-10 12:00:00;ERROR;down", "api", None),
        ("Tue Feb 10 12:00:00 2026 up", "api", "up"),
        ("10-Feb-2026 12:00:00.000 SEVERE down", "api", "SEVERE down"),
        (f"[pod/cart-7d9f8b6c4-x2x9q/app] {ISO} up", "cart", "up"),
        (f"cart-1  | {ISO} up", "cart", "up"),
        (f"{ISO} stdout P u\n{ISO} stdout F p", "api", "up"),
        (f'{{"log":"up\\n","stream":"stdout","time":"{ISO}"}}', "api", "up"),
        (f'{{"Time":{NOON},"Service":"cart","Line":"up"}}', "cart", "up"),
        (f'{{"ts":{NOON}000,"msg":"up","line":12,"service":{{"name":"cart"}}}}', "cart", None),
        (f'level=info ts={ISO} msg="call service=db failed" app=cart', "cart", None),
        ('10.0.0.1 - - [10/Feb/2026:12:00:00 +0000] "GET / HTTP/1.1" 502 1', "api", None),
        ("[2026-02-10 12:00:00] app.ERROR: down", "api", None),
    ],
)
def test_a_layout_gives_its_time_service_and_text(opened, line, service, text):
    assert opened({"api.log": line}).lines == [(NOON, service, text or line)]


@pytest.mark.parametrize(
    ("name", "service"),
    [
        ("checkout-7d9f8b6c4-x2x9q.log", "checkout"),
        ("api.log.1.gz", "api"),
        ("api-2026-02-10.log", "api"),
        ("store-pgsql.log", "store-pgsql"),
        ("cafe\u0301.log", "café"),
        (f"cart-7d9f8b6c4-x2x9q_shop_app-{'a' * 64}.log", "cart"),
        (f"shop_db-0_{'a' * 32}/postgres/0.log", "db"),
    ],
)
def test_the_service_comes_from_the_name(opened, name, service):
    assert opened({name: gzip.compress(f"{ISO} up".encode())}).lines[0][1] == service


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("padding", range(4))
def test_a_character_may_straddle_the_end_of_the_first_block(opened, encoding, padding):
    texts = ["x" * padding + "😀" * 17_000, "连接池耗尽"]
    data = "".join(f"{ISO} {text}\n" for text in texts).encode(encoding)

    assert [line[2] for line in opened({"api.log": data}).lines] == texts


def test_damage_and_late_chinese_leave_a_log_utf8(opened):
    data = bytes(301) + f"\n{ISO} up".encode() * 5000 + b"\xff\n" + f"{ISO} 连接池耗尽".encode()

    assert [line[2] for line in opened({"api.log": data}).lines[-2:]] == ["up\ufffd", "连接池耗尽"]


def test_the_service_flag_names_a_lone_file_but_not_one_of_several(opened):
    files = {"out.log": f"{ISO} up"}

    assert opened(files, services=["cart"]).lines[0][1] == "cart"
    both = opened(files | {"db.log": f"{ISO} up"}, services=["cart"])
    assert [line[1] for line in both.lines] == ["out", "db"]


def test_standard_input_and_pipes_take_the_services_in_order(monkeypatch):
    piped = io.BytesIO(gzip.compress(f"{ISO} up\n".encode() * 9000))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    reading, writing = os.pipe()
    os.write(writing, f"{ISO} up".encode())
    os.close(writing)

    sources = open_files([Path("-"), Path(f"/dev/fd/{reading}")], UTC, ["cart", "db"])

    os.close(reading)
    [counts] = sources.logs.count(Span(NOON, NOON + 60), 60, [LineFilter()], MagicMock())
    assert counts.by_service == {"cart": {NOON: 9000}, "db": {NOON: 1}}


def test_a_trace_joins_its_entry_and_a_crash_stands_alone(opened):
    result = opened({"api.log": f"banner\n{ISO} {TRACE}\n{ISO} INFO up\npanic: nil\n\tmain.go:1\n"})

    assert [line[2] for line in result.lines] == [TRACE, "INFO up", "panic: nil\n\tmain.go:1"]
    assert "1 unreadable line of 7 in api.log (line 1: no date and time)" in result.notes


def test_a_time_without_a_year_is_the_latest_before_the_file_was_written(tmp_path):
    log = tmp_path / "syslog"
    log.write_text("Dec 31 23:59:59 node cart[7]: bye\nE0101 00:00:01.000000 1 a.go:1] hi\n")
    midnight = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
    os.utime(log, (midnight + 60, midnight + 60))

    sources = open_files([log], UTC)

    assert sources.extent == Span(midnight - 1, midnight + 1)
    assert "cart" in sources.logs.services(sources.extent, MagicMock())
    assert sources.notes[0].text.startswith("syslog has no years; assumed 2025 and 2026.")


def test_a_later_line_settles_the_order_of_day_and_month(opened):
    result = opened({"api.log": "10/02/2026 12:00:00 up\n13/02/2026 12:00:00 up\n"})

    assert result.lines[0][0] == NOON


def test_only_a_name_in_two_namespaces_gets_a_prefix(opened):
    pairs = [("api", "a"), ("api", "b"), ("db", "a")]
    text = "".join(f'{ISO} {{app="{app}", namespace="{space}"}} up\n' for app, space in pairs)

    assert [line[1] for line in opened({"x.txt": text}).lines] == ["a/api", "b/api", "db"]


def test_newest_first_output_keeps_the_order_within_a_second(opened):
    text = f"2026-02-10T12:00:01Z {{}} later\n{ISO} {{}} second\n{ISO} {{}} first\n"

    assert [line[2] for line in opened({"x.txt": text}).lines] == ["first", "second", "later"]


def test_progress_reaches_the_size_of_the_files(tmp_path):
    (tmp_path / "api.log").write_text(f"{ISO} up\n" * 10_000)
    seen = []

    open_files([tmp_path], UTC, progress=lambda done, total: seen.append((done, total)))

    assert seen == sorted(seen)
    assert seen[0][0] < 240_000 == seen[-1][0] == seen[-1][1]


def test_what_real_loki_and_logcli_give_is_what_was_pushed(opened, loki):
    if not (logcli := servers.find("logcli")):
        pytest.skip("no logcli on PATH")
    start = datetime(2019, 5, 6, 12, tzinfo=UTC).timestamp()
    pushed = [(start, "api", TRACE), (start + 1, "db", '{"msg":"ok"}'), (start + 2, "db", "up")]
    servers.push(loki, [LogLine(*line) for line in pushed], namespace="exported")
    query, span = '{namespace="exported"}', ("2019-05-06T11:00:00Z", "2019-05-06T13:00:00Z")
    command = [logcli, "--addr", loki, "query", query, "--from", span[0], "--to", span[1]]
    asked = {"query": query, "start": span[0], "end": span[1]}
    answer = requests.get(f"{loki}/loki/api/v1/query_range", params=asked, timeout=30)
    outputs = [answer.content, json.dumps(answer.json(), indent=2)]
    for style in ("default", "jsonl"):
        outputs.append(subprocess.check_output([*command, "-o", style], stderr=subprocess.STDOUT))

    assert [opened({"saved": output}).lines for output in outputs] == [pushed] * 4

    with_stats = subprocess.check_output([*command, "--stats"], stderr=subprocess.STDOUT)
    result = opened({"saved": with_stats})
    assert (result.lines, result.notes) == (pushed, "")

    command[command.index(query)] = f"sum by (app) (count_over_time({query}[5m]))"
    counts = subprocess.check_output(command, stderr=subprocess.STDOUT)
    assert {service for service, _ in opened({"errors.json": counts}).series} == {"api", "db"}


def test_now_dates_times_that_have_no_year(investigate, tmp_path):
    days = ("1231", "0101", "0105")
    (tmp_path / "api.log").write_text("".join(f"I{day} 12:00:00.0 1 a.go:1] up\n" for day in days))

    run = investigate("what broke?", "--from", tmp_path / "api.log", "--now", "2020-01-02T00:00Z")

    scope = run.report["scope"]
    assert (scope["start"][:10], scope["end"][:10]) == ("2019-12-31", "2020-01-05")


JOURNAL = {"__REALTIME_TIMESTAMP": str(int(NOON) * 10**6), "SYSLOG_IDENTIFIER": "api"}


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"time": ISO, "service": "api", "level": "error", "line": "no db"}, "level=error no db"),
        ({"time": ISO, "service": "api", "level": "error", "line": "INFO up"}, "INFO up"),
        ({"time": ISO, "service": "api", "level": "info", "line": "up"}, "up"),
        (JOURNAL | {"PRIORITY": "4", "MESSAGE": "slow db"}, "level=warning slow db"),
        (JOURNAL | {"PRIORITY": "6", "MESSAGE": "ERROR no db"}, "ERROR no db"),
    ],
)
@pytest.mark.parametrize("written", ["{}\n", "[{}]"], ids=["lines", "array"])
def test_a_level_beside_a_wrapped_line_counts(opened, record, text, written):
    result = opened({"x.json": written.format(json.dumps(record))})

    assert result.lines == [(NOON, "api", text)]
