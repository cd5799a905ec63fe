"""Against a real Loki. Each test has a day of its own."""

import pytest

from opsagent.domain.events import Context
from opsagent.domain.logs import LineFilter, LineKind, LineRequest, LogLine
from opsagent.http.client import HttpClient
from opsagent.settings.connections import ServerSettings
from opsagent.sources.identity import ServiceDirectory
from opsagent.sources.loki.api import Budget
from opsagent.sources.loki.source import Loki
from opsagent.util.concurrency import Deadline
from opsagent.util.units import DAY, HOUR, Span
from tests.support import servers
from tests.support.log_examples import LINES
from tests.support.telemetry import ONSET, Telemetry, seconds_from


@pytest.fixture
def own_loki(tmp_path):
    """Loki lists labels without regard to time while lines are in its ingester."""
    with servers.loki(tmp_path) as url:
        yield url


def source(url):
    return Loki(
        HttpClient("Loki", ServerSettings(url=url), str), ServiceDirectory(), Budget(10**12)
    )


def context():
    return Context("test", Deadline(60))


def test_loki_picks_out_the_same_lines_as_the_level_rules(loki):
    span = Span(ONSET, ONSET + HOUR)
    lines = [LogLine(ONSET + 1 + n, "formats", text) for n, (text, *_) in enumerate(LINES)]
    servers.push(loki, lines)

    for kind, column in ((LineKind.ERROR, 2), (LineKind.TROUBLE, 3)):
        expected = [example[0] for example in LINES if example[column]]
        [found] = source(loki).read([LineRequest(span, LineFilter(kind), 500)], context())
        [counts] = source(loki).count(span, 60, [LineFilter(kind)], context())
        assert [line.text for line in found] == expected
        assert sum(counts.by_service["formats"].values()) == len(expected)


def test_names_and_text_stay_text(loki):
    start = ONSET + 3 * DAY
    names, text = ('a"b', "a.c", "x|y\\"), 'say "hi" `now` \\ (.*) 订单'
    lines = [LogLine(start + 70, name, line) for name in (*names, "abc") for line in (text, "no")]
    servers.push(loki, lines)

    wanted = LineFilter(services=names, contains=(text,))
    [counts] = source(loki).count(Span(start, start + HOUR), 60, [wanted], context())

    assert counts.by_service == {name: {start + 60: 1} for name in names}


@pytest.mark.parametrize(("seconds", "last_step"), [(120, None), (127, 7), (127.9, 7), (179, 59)])
def test_a_count_stops_at_the_end_of_its_span(own_loki, seconds, last_step):
    servers.push(own_loki, [LogLine(ONSET + n + 0.95, "cart", "INFO hi") for n in range(240)])

    span = Span(ONSET, ONSET + seconds)
    [counts] = source(own_loki).count(span, 60, [LineFilter()], context())

    assert [counts.by_service["cart"].get(ONSET + n) for n in (0, 60, 120)] == [60, 60, last_step]


@pytest.mark.parametrize("kind", ["loki", "files"])
@pytest.mark.parametrize(("now", "verdict"), [(-3, "healthy"), (8, "incident")])
def test_a_fault_counts_only_if_it_began_by_the_end(
    investigate, request, tmp_path, kind, now, verdict
):
    scene = Telemetry(tmp_path / "scene", ONSET + 4)
    served = '10.0.0.1 - - [10/Feb/2026:12:00:00 +0000] "GET /cart HTTP/1.1" {} 12'
    scene.log("cart", "INFO served {n}", 60).log("nginx", served.format(200), 120)
    scene.log("cart", "ERROR could not save {n}", 1200, since=0, until=60)
    scene.log("nginx", served.format(502), 1200, since=0, until=60)
    flags = scene.flags()[:2]
    if kind == "loki":
        flags = "--loki", request.getfixturevalue("own_loki")
        servers.push(flags[1], scene.lines)

    run = investigate("anything wrong?", *flags, "--since", "15m", "--now", int(scene.onset + now))

    assert run.report["verdict"] == verdict


def test_an_onset_is_found_behind_more_lines_than_one_request_returns(investigate, loki, tmp_path):
    scene = Telemetry(tmp_path, ONSET + 6 * DAY)
    scene.log("loud", 'level=error msg="bad token" id={n}', 150)
    scene.log("quiet", "INFO tick {n}", 20)
    trace = 'ERROR sync {n} failed\nTraceback (most recent call last):\n  File "a.py", line 3\n'
    scene.log("quiet", trace + "socket.gaierror: Name or service not known", 30, since=0)
    servers.push(loki, scene.lines)

    run = investigate("what broke?", "--loki", loki, "--at", int(scene.onset))

    assert run.cause == ("quiet", "dns")
    assert seconds_from(run.report["onset"], scene.onset) <= 1
    assert run.facts("quiet", "log-errors")[0]["during"] == 30


def test_finds_a_service_label_that_loki_does_not_know(own_loki):
    lines = [LogLine(ONSET + 1, name, "hello") for name in ("cart", "pay")]
    servers.push(own_loki, lines, label="compose_service", job="docker")

    assert source(own_loki).services(Span(ONSET, ONSET + HOUR), context()) == {"cart", "pay"}


def test_says_how_to_name_a_label_that_it_cannot_guess(investigate, own_loki, monkeypatch):
    servers.push(own_loki, [LogLine(ONSET + n, "cart", "INFO hi") for n in range(900)], label="who")
    flags = ("--loki", own_loki, "--at", int(ONSET))

    assert "OPSAGENT_LOKI_SERVICE_LABEL" in investigate("is cart ok?", *flags).err
    monkeypatch.setenv("OPSAGENT_LOKI_SERVICE_LABEL", "who")
    assert investigate("is cart ok?", *flags).report["scope"]["services"] == ["cart"]


def test_a_collector_s_job_is_split_by_file_and_unit(own_loki):
    def push(value, label, job):
        servers.push(own_loki, [LogLine(ONSET + 1, value, "hello")], label=label, job=job)

    for path in ("/var/log/cart.log", "/var/log/nginx/access.log", "/var/log/nginx/error.log"):
        push(path, "filename", "varlogs")
    push("pay.service", "unit", "systemd-journal")
    push("cron", "syslog_identifier", "systemd-journal")
    for path in ("/logs/web.log", "/logs/worker.log"):
        push(path, "filename", "checkout")

    found = source(own_loki).services(Span(ONSET, ONSET + HOUR), context())

    assert found == {"cart", "nginx", "pay", "cron", "checkout"}


@pytest.mark.parametrize(
    ("label", "info", "error"),
    [
        ("priority", "6", "3"),
        ("priority_keyword", "info", "err"),
        ("level", "I", "E"),
        ("severity_text", "Information", "Critical"),
    ],
)
def test_a_label_gives_the_level_of_lines_that_have_none(own_loki, label, info, error):
    for second, value in enumerate((info, error, info), 1):
        servers.push(
            own_loki, [LogLine(ONSET + second, "cart", f"line {second}")], **{label: value}
        )

    errors = LineRequest(Span(ONSET, ONSET + 60), LineFilter(LineKind.ERROR), 9)
    [found] = source(own_loki).read([errors], context())

    assert [line.text for line in found] == ["level=error line 2"]


def test_labels_that_loki_requires_are_added_to_every_selector(tmp_path):
    with servers.loki(tmp_path, required_labels=["team", "namespace"]) as url:
        servers.push(url, [LogLine(ONSET + 1, name, "ERROR no") for name in "ab"], team="t")
        [counts] = source(url).count(Span(ONSET, ONSET + 60), 60, [LineFilter()], context())

    assert counts.by_service == {"a": {ONSET: 1}, "b": {ONSET: 1}}
