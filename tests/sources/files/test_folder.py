import gzip
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opsagent.sources.files.reading import read_time

from opsagent.sources.files import jsonl


@pytest.fixture
def export(telemetry):
    telemetry.service("front", latency_p99_seconds=1.1).service("db", latency_p99_seconds=1.0)
    telemetry.log("db", "INFO ok {n}", 5).log("db", "ERROR lock wait {n}", 40, since=0)
    telemetry.call("front", "db").flags()
    return telemetry.folder


@pytest.fixture
def findings(investigate, export):
    def run(*paths):
        flags = [word for path in paths or [export] for word in ("--from", path)]
        report = investigate("what broke?", *flags).report
        return report["suspects"], [fact["statement"] for fact in report["evidence"]]

    return run


def upside_down(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *reversed(rows)]).encode()


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        upside_down,
    ],
    ids=["gzip", "bom and crlf", "utf-16", "unsorted"],
)
def test_another_spelling_gives_the_same_findings(export, findings, rewrite):
    clean = findings()
    for path in export.iterdir():
        path.write_bytes(rewrite(path.read_text()))

    assert findings() == clean
    assert clean[0][0]["affects"] == ["front"]


def test_files_can_be_named_one_by_one_and_count_once(export, findings):
    assert findings(*export.iterdir(), export) == findings()


def test_logs_too_large_to_keep_are_streamed_to_the_same_findings(findings, monkeypatch):
    kept = findings()
    monkeypatch.setattr(jsonl, "_MOST_KEPT_BYTES", 1000)

    assert findings() == kept


def test_with_no_time_the_window_is_all_of_the_data(investigate, export):
    report = investigate("what broke?", "--from", export).report

    assert report["scope"]["start"] == "2026-02-10T10:45:00+00:00"
    assert report["scope"]["end"] == "2026-02-10T12:30:00+00:00"
    assert report["onset"] == "2026-02-10T12:00:00+00:00"


def test_a_time_outside_the_files_says_what_they_cover(investigate, export):
    run = investigate("what broke?", "--from", export, "--at", "2026-02-01T10:00")

    assert run.code == 3
    assert "The files cover Tue 10 Feb 2026, 10:45–12:30 UTC" in run.err


def test_other_files_and_bad_lines_are_noted(investigate, export):
    (export / "notes.txt").write_text("hello")
    (export / "photo.png").write_bytes(bytes(range(256)))
    with (export / "metrics.csv").open("a") as file:
        file.write("1770724800,db,cpu_usage_cores,lots\n1770724800,db,cpu_usage_cores,NaN\n")
    with (export / "logs.jsonl").open("a") as file:
        file.write('{"time": 1770724800, "serv')

    run = investigate("what broke?", "--from", export)

    assert run.cause[0] == "db"
    assert "Skipped 2 files in no known format: notes.txt and photo.png." in run.gaps
    assert (
        "1 unreadable line of 2,112 in metrics.csv (line 2112: 'lots' is not a number)" in run.gaps
    )
    assert "in logs.jsonl (line 1726: not valid JSON)" in run.gaps


def test_a_file_with_many_bad_lines_cannot_show_health(investigate, telemetry):
    telemetry.service("api").rows += [(int(telemetry.onset), "api", "error_ratio", "#N/V")] * 99

    report = investigate("what broke?", *telemetry.flags()).report

    assert (report["verdict"], report["degraded"]) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", b"x,y\n1,2\n", "is in no known format"),
        ("a.csv", b"time,service,metric,value\nnoon,a,cpu,1\n", "line 2: 'noon' is not a"),
        ("a.csv", b"time,service,metric,value\n1770724800,a,cpu,0,5\n", "line 2: 5 fields"),
        ("a.csv", b"caller,callee\na,b\n", "No metrics or logs in"),
        ("a.gz", gzip.compress(b"time,service,metric,value\n" * 99)[:-9], "cut off or damaged"),
        ("a.jsonl", b"x" * 1_000_001, "line of over 1,000,000 characters"),
        ("missing", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_a_usage_error(investigate, home, name, content, said):
    if content:
        (home / name).write_bytes(content)

    run = investigate("what broke?", "--from", name)

    assert (run.code, run.out) == (2, "")
    assert name in run.err
    assert said in run.err


@given(st.integers(10**9, 4 * 10**9), st.sampled_from([1, 10**3, 10**6, 10**9]))
def test_a_time_reads_the_same_in_any_unit_and_as_iso(seconds, scale):
    assert read_time(str(seconds * scale), UTC) == pytest.approx(seconds, abs=1e-3)
    assert read_time(datetime.fromtimestamp(seconds, UTC).isoformat(), UTC) == seconds


anything = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just([])


@given(
    st.fixed_dictionaries({"time": anything | st.just(2e9), "service": anything, "line": anything})
)
def test_any_record_is_read_or_refused_with_a_reason(record):
    try:
        line = jsonl.read_record(json.dumps(record), UTC)
    except ValueError:
        return
    assert (line.service, line.text) == (record["service"].strip(), record["line"])
    assert 1e8 <= line.time < 1e10
