"""Text layouts and exported records, each with its right time, service and level."""
# ruff: noqa: E501 - a sample is easier to read in one piece

import json
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.analysis.logs.access import learn_access_layout, route_of, upstream_of
from opsagent.analysis.logs.events import read_events
from opsagent.analysis.logs.layouts import learn_level_layout
from opsagent.analysis.logs.levels import Level
from opsagent.domain.logs import LogLine
from opsagent.errors import UsageError
from opsagent.sources.identity import service_in_path
from tests.support.log_layouts import LEVELS, REQUESTS

NOON, ISO = 1770724800, "2026-02-10T12:00:00Z"
POD = "cart-7d9f8b6c4-x2x9q"


def events(result):
    found = read_events(LogLine(*line) for line in result.lines)
    return [(event.time, event.service, event.level, event.message) for event in found]


@pytest.mark.parametrize(
    "stamp",
    [
        *("2026-02-10 15:00:00.000 +03", "2026-02-10 15:00:00 MSK", "2026-02-10 17:30:00 +0530"),
        *("2026-02-10 23:00:00 AEDT", "2026-02-10 09:00:00 -03", "2026-02-10 20:00:00 GMT+8"),
        *("[10-Feb-2026 13:00:00 Europe/Berlin]", "2026-02-10 07:00:00.000 America/New_York"),
        *("2026-02-10 17:00:00 YEKT", "Tue 2026-02-10 13:00:00 CET"),
        *("2026-02-10 21:00:00JST", "2026-02-10 15:00:00 (MSK)", "[2026-02-10 13:00:00:000 CET]"),
        *("26/02/10 12:00:00", "260210 120000", "20260210-12:0:0:0", "20260210T120000Z"),
        *("[10-Feb-2026 15:00:00 MSK]", "Tue Feb 10 21:00:00 JST 2026", "2026/02/10 - 12:00:00"),
        *(
            "[main] 2026-02-10 12:00:00,000",
            "web-1 [p 7] [2026-02-10 12:00:00]",
            "I20260210 12:00:00.0",
        ),
        *(f"7 node-3 hw {NOON} 1", f"{NOON}000000", "Feb 10, 2026 @ 12:00:00.000"),
    ],
)
def test_a_time_is_found_in_any_form_near_the_start(opened, stamp):
    result = opened({"api.log": f"{stamp} ledger said no\n" * 3})

    assert [line[:2] for line in result.lines] == [(NOON, "api")] * 3


def test_one_container_of_many_may_write_a_zone(opened):
    text = "api-1 | 2026-02-10 12:00:00 up\n" * 5 + "db-1  | 2026-02-10 15:00:00 MSK LOG: up\n"

    assert {line[0] for line in opened({"all.log": text}).lines} == {NOON}


def test_a_record_with_no_time_takes_its_message_s_time_and_zone(opened):
    result = opened({"api.log": '{"message":"2026-02-10 15:00:00 MSK up"}\n'})

    assert result.lines == [(NOON, "api", "up")]


def test_an_unknown_zone_is_refused_by_name(opened):
    with pytest.raises(UsageError, match="line 1: Europe/Atlantis is not a known time zone"):
        opened({"api.log": "2026-02-10 12:00:00 Europe/Atlantis up"})


@pytest.mark.parametrize("first_word", ["-10", "CAT", "MET"])
def test_a_rare_word_after_the_time_is_no_zone(opened, first_word):
    text = "2026-02-10 12:00:00 up\n" * 3 + f"2026-02-10 12:00:00 {first_word} degrees\n"

    assert opened({"api.log": text}).lines[-1] == (NOON, "api", f"{first_word} degrees")


def test_a_time_in_a_sentence_starts_no_entry(opened):
    entry = "INFO [a 1] 2026-02-10 12:00:00 up\n"
    result = opened({"api.log": entry * 9 + "expired at 2020-01-01 00:00:00\n" + entry})

    assert {line[0] for line in result.lines} == {NOON}


@pytest.mark.parametrize(
    ("name", "zone", "clock"),
    [
        ("IST", "Asia/Kolkata", "17:30"),
        ("CST", "Etc/GMT-8", "20:00"),
        ("CST", "US/Central", "06:00"),
    ],
)
def test_an_ambiguous_zone_is_refused_by_name_unless_tz_settles_it(opened, name, zone, clock):
    line = f"2026-02-10 {clock}:00 {name} [81] LOG: up"

    with pytest.raises(UsageError) as refusal:
        opened({"db.log": f"\n{line}\n{line}"}, zone=UTC)

    assert f"db.log, line 2: {name} may be one of several time zones.\n  {line}" in str(
        refusal.value
    )
    assert opened({"db.log": line}, zone=ZoneInfo(zone)).lines[0][0] == NOON


@pytest.mark.parametrize(
    "form",
    [
        "{name}    | {iso} {text}",
        "\x1b[36m{name}-1  |\x1b[0m {iso} {text}",
        "shop_{name}.1.k2x9f0a1b2c3@node-1    | {iso} {text}",
        "{iso} shop_{name}.2.k2x9f0a1b2c3@node-1    | {text}",
        "{name}-7d9f8b6c4-x2x9q app {iso} {text}",
        "shop {name}-0 app {iso} {text}",
        '{name}-7d9f8b6c4-x2x9q app {{"ts":"{iso}","level":"error","msg":"no"}}',
        "[{name}-7d9f8b6c4-x2x9q] {iso} {text}",
        "logs/{name}.log:{iso} {text}",
        "{iso} host1 {name}[812]: {text}",
        "{iso} host1 docker/{name}[812]: {text}",
        "<27>1 {iso} host1 {name} 812 - - no",
        "Tue 2026-02-10 12:00:00 UTC host1 {name}.service[812]: {text}",
        "{iso} host1 daemon.err {name}[812]: no",
        "{iso} daemon.err {name}[812]: no",
        "==> /var/log/{name}.log <==\n{iso} {text}\n",
        '{iso} {{"level":"error","service":"{name}","msg":"no"}}',
        '{iso} {{"level":"error","service":{{"env":"a","name":"{name}"}},"msg":"no"}}',
        "{iso} level=error service={name} msg=no",
        "ts={iso} level=error svc={name} msg=no",
        '{{"message":"{iso} {text}","podName":"{name}-7d9f8b6c4-x2x9q","containerName":"app"}}',
        '{{"ts":"{iso}","level":"error","msg":"no","container":"{name}"}}',
        "0|{name}  | {iso} {text}",
        '{{"timestamp":"{iso}","short_message":"no","level":"error","_container_name":"/{name}"}}',
        '{{"ts":"{iso}","level":"error","msg":"no","dd":{{"service":"{name}"}}}}',
        '<27>1 {iso} host1 {name} - ID7 [a b="c\\]"][d] no',
    ],
)
def test_each_line_goes_to_the_service_that_wrote_it(opened, form):
    names = ["cart", "mail-relay"] * 3
    lines = [form.format(name=name, iso=ISO, text="ERROR no") for name in names]

    result = opened({"saved.txt": "\n".join(lines)})

    assert events(result) == [(NOON, name, Level.ERROR, "no") for name in names]


@pytest.mark.parametrize("prefix", ["info | ", "[main] ", "https ", "main worker ", "ERROR "])
def test_another_prefix_names_no_service(opened, prefix):
    assert {line[1] for line in opened({"api.log": f"{prefix}{ISO} up\n" * 5}).lines} == {"api"}


@pytest.mark.parametrize(
    "text",
    [
        f"{ISO} at=info path=/a service=12ms status=200\n",
        f"time={ISO} at=info path=/a service=12ms status=200\n",
        f'{ISO} level=info msg="calling service=db now"\n',
        f'{ISO} {{"msg":"up","peer":{{"service":"db"}}}}\n',
        f"{ISO} level=info service=db msg=called\n" + f"{ISO} level=info msg=up\n" * 2,
        f'{{"timestamp":"{ISO}","dbname":"a","application_name":"psql","message":"up"}}\n',
    ],
)
def test_a_callee_a_client_or_a_duration_is_not_the_writer(opened, text):
    assert {line[1] for line in opened({"api.log": text * 3}).lines} == {"api"}


def test_a_task_s_log_stream_names_its_service(opened):
    [line] = opened({"tail.txt": f"{ISO} ecs/cart/{'0f' * 16} up"}).lines

    assert line[1] == "cart"


def test_a_column_in_utc_is_not_in_the_run_s_zone(opened):
    text = 'TimeGenerated [UTC],ContainerName,LogMessage\n"2/10/2026, 12:00:00 PM",cart,up\n'
    text += '"2/13/2026, 12:00:00 PM",cart,up\n'

    assert opened({"a.csv": text}, zone=ZoneInfo("Asia/Tokyo")).lines[0] == (NOON, "cart", "up")


def test_a_trace_stays_with_its_pod_among_the_lines_of_others(opened):
    lines = [f"{POD} app {ISO} ERROR no", f"{POD} app KeyError: 'a'", f"db-0 db {ISO} INFO up"]

    result = opened({"stern.log": f"+ {POD} › app\n" + "\n".join(lines * 2)})

    assert [line[1:] for line in result.lines[:2]] == [
        ("cart", "ERROR no\nKeyError: 'a'"),
        ("db", "INFO up"),
    ]
    assert not result.notes


def test_one_unit_s_journal_keeps_the_name_of_its_file(opened):
    lines = [f"{ISO} host1 {program}[7]: up" for program in ("python3", "systemd", "python3")]

    assert {line[1] for line in opened({"cart.log": "\n".join(lines)}).lines} == {"cart"}


def otlp(**record):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "cart"}}]}
    record |= {"timeUnixNano": f"{NOON}000000000", "body": {"stringValue": "no"}}
    return {"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": [record]}]}]}


INNER = json.dumps({"level": "error", "msg": "no"})
ECS = {"@timestamp": ISO, "log": {"level": "error"}, "service": {"name": "cart"}, "message": "no"}
DATADOG = {"timestamp": ISO, "status": "error", "service": "cart", "message": "no"}
JOURNAL = {"__REALTIME_TIMESTAMP": f"{NOON}000000", "SYSLOG_IDENTIFIER": "java", "PRIORITY": "3"}
RECORDS = {
    "elasticsearch hit": {"_index": "logs", "_id": "a", "_source": ECS},
    "datadog event": {"id": "a", "content": DATADOG},
    "kubernetes": {"@timestamp": ISO, "message": INNER, "kubernetes": {"pod": {"name": POD}}},
    "fluent bit": {"date": NOON, "log": "ERROR no", "kubernetes": {"labels": {"app": "cart"}}},
    "google": {"timestamp": ISO, "severity": "ERROR", "jsonPayload": {"message": "no"}, "resource": {"labels": {"container_name": "cart"}}},
    "google function": {"timestamp": ISO, "textPayload": "ERROR no", "resource": {"labels": {"function_name": "cart"}}},
    "splunk": {"result": {"_time": ISO, "_raw": "ERROR no", "service": "cart"}},
    "journal": JOURNAL | {"_SYSTEMD_UNIT": "cart@2.service", "MESSAGE": "no"},
    "journal in bytes": JOURNAL | {"_SYSTEMD_UNIT": "cart.service", "MESSAGE": list(b"no")},
    "log4j": {"instant": {"epochSecond": NOON}, "level": "ERROR", "message": "no", "service": "cart"},
    "tracing": {"timestamp": ISO, "level": "ERROR", "fields": {"message": "no", "app": "cart"}},
    "a callee is not the writer": {"ts": ISO, "level": "error", "msg": "no", "app": "cart", "peer": {"service": "db"}},
    "a time that is a duration": {"time": 12, "timestamp": ISO, "level": "error", "msg": "no", "app": "cart"},
}  # fmt: skip
DOCUMENTS = {
    "elasticsearch": {"took": 3, "hits": {"total": {"value": 1}, "hits": [RECORDS["elasticsearch hit"]]}},
    "elasticsearch fields": {"hits": {"hits": [{"fields": {"@timestamp": [ISO], "message": ["ERROR no"], "service.name": ["cart"]}}]}},
    "datadog": {"data": [{"id": "a", "type": "log", "attributes": DATADOG}], "meta": {}},
    "cloudwatch events": {"events": [{"logStreamName": "ecs/cart/a1", "timestamp": NOON * 1000, "message": "ERROR no", "ingestionTime": 1}]},
    "cloudwatch subscription": {"logGroup": "/aws/lambda/cart", "logEvents": [{"id": "1", "timestamp": NOON * 1000, "message": INNER}]},
    "cloudwatch insights": {"results": [[{"field": "@timestamp", "value": "2026-02-10 12:00:00.000"}, {"field": "@message", "value": INNER}, {"field": "@log", "value": "12:/ecs/cart"}]], "status": "Complete"},
    "grafana": [{"line": "level=error msg=no", "timestamp": f"{NOON}000000000", "fields": {"app": "cart"}}],
    "otlp": otlp(severityText="Error", attributes=[{"key": "n", "value": {"intValue": "1"}}]),
    "otlp number": otlp(severityNumber=17),
}  # fmt: skip
WANTED = (NOON, "cart", Level.ERROR, "no")


@pytest.mark.parametrize("name", RECORDS)
@pytest.mark.parametrize("form", ["lines", "array", "indented"])
def test_a_record_is_read_at_any_depth(opened, name, form):
    one = json.dumps(RECORDS[name], indent=2 if form == "indented" else None)
    text = f"[{one},{one}]" if form == "array" else f"{one}\n{one}\n"

    assert events(opened({"export.json": text})) == [WANTED] * 2


@pytest.mark.parametrize("name", DOCUMENTS)
@pytest.mark.parametrize("indent", [None, 1])
def test_records_are_found_inside_an_export(opened, name, indent):
    pages = f"{json.dumps(DOCUMENTS[name], indent=indent)}\n" * 2

    result = opened({"export.json": pages})

    assert (events(result), result.notes) == ([WANTED] * 2, "")


@pytest.mark.parametrize(
    "text",
    [
        f'Date,Host,Service,Content\n{ISO},"""h1""",cart,ERROR no\n',
        f"Time,Line,tsNs,id,app,namespace\n{NOON}000,level=error msg=no,1,1_a,cart,shop\n",
        '@timestamp,log.level,service.name,message\n"Feb 10, 2026 @ 12:00:00.000",error,cart,no\n',
        f'Date,Service,Content\n{ISO},"""cart""",ERROR no\n',
        f"_time,source,_raw\n{ISO},/var/log/cart.log,ERROR no\n",
        f'@timestamp,@message\n{ISO},"{{""level"":""error"",""app"":""cart"",""msg"":""no""}}"\n',
        "date;time;level;app;msg\n10.02.2026;12:00:00;ERROR;cart;no\n",
        f'@timestamp,@message,@logStream\n{ISO},"ERROR no\n  more",ecs/cart/a1\n',
        f"timestamp\tstatus\tservice\tmessage\n{ISO}\terror\tcart\tno\n",
        f'Common labels: {{"app":"cart"}}\nLine limit: 9\n\n{NOON}000\t{ISO}\t{INNER}\n',
    ],
)
def test_a_table_of_lines_is_a_log(opened, text):
    result = opened({"export.txt": text})

    assert (events(result), result.notes) == ([WANTED], "")


def test_a_w3c_log_gives_requests(investigate, home):
    header = "#Version: 1.0\n#Fields: date time cs-method cs-uri-stem sc-status time-taken\n"
    rows = [
        f"2026-02-10 12:{m:02}:{s:02} GET /a {500 if m >= 40 else 200} 9"
        for m in range(50)
        for s in (0, 20, 40)
    ]
    (home / "web.log").write_text(
        header + "\n".join(rows[:9]) + f"\n{header}" + "\n".join(rows[9:])
    )

    [errors] = investigate("what broke?", "--from", "web.log").facts("web", "errors")

    assert errors["counts"] == {"count": 30, "total": 30}


def test_a_list_in_a_record_is_no_export(opened):
    record = {
        "items": [{"sku": "a", "time": ISO}],
        "time": ISO,
        "level": "error",
        "msg": "no",
        "app": "cart",
    }

    assert events(opened({"api.log": json.dumps(record, indent=1)})) == [WANTED]


def test_an_unknown_format_shows_its_first_line(opened):
    with pytest.raises(UsageError, match=r"x.log is in no known format. Line 2 is:\n  12:00 up"):
        opened({"x.log": "\n12:00 up\n"})


@pytest.mark.parametrize(
    ("path", "service"),
    [
        ("/var/log/cart.log.1", "cart"),
        ("/var/log/nginx/error.log", "nginx"),
        ("/opt/cart/logs/app-2026-02-10.log", "cart"),
        ("/var/log/cart-access.log", "cart"),
        (f"/var/log/pods/shop_{POD}_1f/app/0.log", "cart"),
        ("C:\\cart\\logs\\out.txt", "cart"),
    ],
)
def test_a_path_names_its_service(path, service):
    assert service_in_path(path) == service


FORMS = [form for form, *_ in (*LEVELS.values(), *REQUESTS.values())]
pieces = st.sampled_from([*'"[]{}|\\ \t/=:', "GET ", "200 ", "E ", "info ", "²", "1e-", ISO, "٣"])
damage = st.tuples(
    st.integers(0, 120), st.integers(0, 9), st.lists(pieces, max_size=4).map("".join)
)


@settings(max_examples=150)
@given(st.sampled_from(FORMS), damage)
def test_a_damaged_line_is_learnt_from_without_a_fault(opened, form, damage):
    at, cut, scrap = damage
    values = {"iso": ISO, "clf": "10/Feb/2026:12:00:00 +0000", "level": "info", "text": "up"}
    line = form.format(n=1, status=200, ms=5, s=0.005, go="5ms", **values)
    lines = [line[:at] + scrap + line[at + cut :]] * 5

    if levels := learn_level_layout(lines):
        assert levels.with_prefixes(lines)[0].endswith(lines[0])
    if access := learn_access_layout(lines):
        assert set(access.statuses(lines)) <= {0, 1, 2, 3, 4, 5}
        assert not access.durations(lines)[0] < 0
    assert upstream_of(lines[0]) in lines[0]
    assert route_of(lines[0]).rpartition(" ")[2] in lines[0]
    try:
        outcome = opened({"api.log": "\n".join(lines)}).sources.all[0].name
    except UsageError as error:
        outcome = error.problem
    assert "api.log" in outcome


@pytest.mark.parametrize(
    ("line", "duration"),
    [
        ('192.0.2.7 - - [10/Feb/2026:12:00:00 +0000] "GET /a HTTP/1.1" 503 51 48000', 48000),
        ('{"uri":"/a","status":503,"upstream_response_time":0.01,"request_time":0.048}', 0.048),
        ('{"uri":"/a","status":503,"latencies":{"proxy":40,"request":48}}', 0.048),
        ("method:GET\turi:/a\tstatus:503\treqtime:0.048", 0.048),
        ('{"reqId":"a","res":{"statusCode":503},"responseTime":48,"msg":"completed"}', 0.048),
        ('{"RequestURI":"/a","EdgeResponseStatus":503,"OriginResponseDurationMs":48}', 0.048),
    ],
)
def test_a_request_has_its_status_and_duration(line, duration):
    layout = learn_access_layout([line] * 5)

    assert (layout.statuses([line]), layout.durations([line])) == ([5], [duration])


def test_a_request_counts_when_only_failures_are_in_colour():
    layout = learn_access_layout(['"GET /a HTTP/1.1" 200 -'] * 5)

    assert layout.statuses(['"\x1b[35m\x1b[1mGET /a HTTP/1.1\x1b[0m" 500 -']) == [5]


def test_a_size_is_no_duration():
    assert not learn_access_layout(['192.0.2.7 - - "GET /a HTTP/1.1" 200 5100'] * 5).duration
