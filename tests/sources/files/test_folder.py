import gzip

import pytest

from opsagent.sources.files import input, log_spool, metrics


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
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        upside_down,
    ],
    ids=["gzip", "bom and crlf", "utf-16", "utf-16-le", "utf-16-be", "unsorted"],
)
def test_another_spelling_gives_the_same_findings(export, findings, rewrite):
    clean = findings()
    for path in export.iterdir():
        path.write_bytes(rewrite(path.read_text()))

    assert findings() == clean
    assert clean[0][0]["affects"] == ["front"]


def test_files_can_be_named_one_by_one_and_count_once(export, findings):
    assert findings(*export.iterdir(), export) == findings()


def test_data_too_large_for_memory_gives_the_same_findings(findings, monkeypatch):
    kept = findings()
    monkeypatch.setattr(input, "_MAX_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(log_spool, "_CHUNK_BYTES", 9000)
    monkeypatch.setattr(metrics, "_MAX_PENDING_SAMPLES", 500)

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
    ("name", "content", "message"),
    [
        ("a.csv", b"x,y\n1,2\n", "is in no known format"),
        ("a.csv", b"time,service,metric,value\nnoon,a,cpu,1\n", "line 2: 'noon' is not a"),
        ("a.csv", b"time,service,metric,value\n1770724800,a,cpu,0,5\n", "line 2: 5 fields"),
        ("a.csv", b"caller,callee\na,b\n", "No metrics, logs or spans in"),
        ("a.gz", gzip.compress(b"time,service,metric,value\n" * 99)[:-9], "cut off or damaged"),
        ("a.jsonl", b"x" * 1_000_001, "line of over 1,000,000 characters"),
        (
            "a.gz",
            gzip.compress(b"2026-02-10T12:00:00Z " + (b" " * 9999 + b"\n") * 1700),
            "200 times",
        ),
        ("a.jsonl", b'{"time":' + b"[" * 5000, "line 1: JSON nested over 100 levels"),
        ("a.json", b'{"data":{"resultType":' + b"[" * 5000, "line 1: JSON nested over 100"),
        (
            "a.json",
            b'{"data":{"resultType":"matrix",\n"result":[{"met',
            "line 2: the JSON is cut off",
        ),
        ("a.json", b'{"status":"error","errorType":"bad_data","error":"no (\\n"}', "error: no ("),
        ("a.json", b'[{"metric":{},"value":[1770724800,"1"]}]', "Save the answer of query_range"),
        ("a.log", b"INFO no time here\n", "add --timestamps"),
        ("a.log", b"\n03/04/2026 12:00:00 INFO up\n", "line 2: 03/04/2026 may have the day or"),
        ("cpu.csv", b'Time,api\n1770724800,"1,234"\n', "line 2: 1,234 may have a decimal or"),
        ("cpu.csv", b"Time,api\n2026-02-10 12:00 IST,1\n", "line 2: IST may be one of several"),
        ("missing", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_a_usage_error(investigate, home, name, content, message):
    if content:
        (home / name).write_bytes(content)

    run = investigate("what broke?", "--from", name)

    assert (run.code, run.out) == (2, "")
    assert name in run.err
    assert message in run.err


def test_a_recording_or_a_subfolder_in_a_folder_is_named_as_such(investigate, export):
    kept = export / "old" / "kept"
    investigate("what broke?", "--from", export, "--record", kept)

    beside = investigate("what broke?", "--from", export)
    above = investigate("what broke?", "--from", kept.parent)

    assert (
        "Skipped 1 subfolder: old. Subfolders are not read, so pass each one with --from."
        in beside.gaps
    )
    assert above.code == 2
    assert f"Skipped 1 recording: {kept}. Give a recording to --from alone." in above.err
