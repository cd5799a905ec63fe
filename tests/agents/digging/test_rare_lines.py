"""A line just before the onset is a candidate trigger, unless it is logged otherwise too."""

import pytest

from opsagent.domain.logs import LogLine
from opsagent.util.units import DAY, MINUTE
from tests.support import servers
from tests.support.telemetry import ONSET, Telemetry

QUESTION = "why is api failing?"
FLAG = "INFO feature flag new_pricing switched on"


def failing(telemetry, per_minute=20):
    telemetry.log("api", "INFO served request {n}", per_minute)
    telemetry.log("api", "INFO cache hit for key {n}", per_minute / 2)
    return telemetry.log("api", "ERROR pricing failed for {n}", 30, since=0)


def once(telemetry, text, *offsets, service="api"):
    telemetry.lines += [LogLine(telemetry.onset + at, service, text) for at in offsets]
    return telemetry


def rare_lines(run):
    facts = [fact for fact in run.report["evidence"] if fact["subtype"] == "rare-line"]
    return [fact["pattern"]["message"] for fact in facts]


@pytest.mark.parametrize(
    "text",
    [
        FLAG,
        "DEBUG configuration reloaded from consul",
        "WARN running migration add_tax_column",
        "INFO now quoting from the secondary price book",
        '{"level":"info","msg":"signing key rotated","kid":"b"}',
    ],
)
def test_a_line_at_any_level_is_quoted(investigate, telemetry, text):
    run = investigate(QUESTION, *once(failing(telemetry), text, -70).flags())

    [message] = rare_lines(run)
    assert message in text
    assert f'Just before, api logged a rare line: "{message}"' in run.report["summary"]
    assert "the rare line at 11:58" in run.report["actions"][0]["text"]


@pytest.mark.parametrize(
    ("offsets", "is_rare"),
    [
        ([-70, -69, -66], True),
        ([-70, 20 * MINUTE], True),
        ([-70 - 15 * MINUTE * n for n in range(-1, 5)], False),
        ([-70, -70 * MINUTE], False),
        ([-70, 5 * MINUTE, 10 * MINUTE], False),
        ([-30 * MINUTE], False),
        ([4 * MINUTE], False),
    ],
    ids=["by each replica", "undone", "all day", "an hour ago", "ever after", "early", "late"],
)
def test_only_a_line_that_is_not_logged_otherwise_counts(investigate, telemetry, offsets, is_rare):
    run = investigate(QUESTION, *once(failing(telemetry), FLAG, *offsets).flags())

    assert bool(rare_lines(run)) == is_rare


def test_a_statement_that_recurs_with_other_words_is_not_rare(investigate, telemetry):
    for n, name in enumerate(["alice", "bob", "carol", "dave", "erin"]):
        once(telemetry, f"INFO user {name} updated the profile", -70 - n * 12 * MINUTE)

    assert rare_lines(investigate(QUESTION, *failing(telemetry).flags())) == []


def test_nothing_is_rare_in_logs_that_have_only_just_begun(investigate, telemetry):
    telemetry.service("api", error_ratio=0.3)
    telemetry.start = telemetry.onset - 8 * MINUTE

    assert rare_lines(investigate(QUESTION, *once(failing(telemetry), FLAG, -70).flags())) == []


@pytest.mark.parametrize(("service", "is_found"), [("prices", True), ("mail", False)])
def test_the_lines_of_a_callee_are_searched_too(investigate, telemetry, service, is_found):
    failing(telemetry).call("api", "prices").log(service, "INFO done {n}", 5)

    run = investigate(QUESTION, *once(telemetry, FLAG, -70, service=service).flags())

    assert bool(rare_lines(run)) == is_found


def test_loki_finds_one_line_among_thousands(investigate, loki, tmp_path):
    telemetry = Telemetry(tmp_path, ONSET - 106 * DAY)
    servers.push(loki, once(failing(telemetry, per_minute=400), FLAG, -20).lines)

    run = investigate(QUESTION, "--loki", loki, "--at", int(telemetry.onset))

    assert rare_lines(run) == [FLAG.removeprefix("INFO ")]


def test_one_flag_that_is_set_all_day_does_not_hide_another(investigate, telemetry):
    once(failing(telemetry), "INFO feature flag banner switched on", *range(-200, -4000, -600))
    run = investigate(QUESTION, *once(telemetry, FLAG, -50).flags())

    assert rare_lines(run) == [FLAG.removeprefix("INFO ")]
