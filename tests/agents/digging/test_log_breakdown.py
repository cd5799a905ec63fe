"""The value of a log field that holds the harm is named, in files and on a real Loki."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.logs.fields import fields_in
from opsagent.domain.logs import LogLine
from opsagent.util.units import DAY
from tests.support import servers
from tests.support.telemetry import ONSET, Telemetry

QUESTION = "why is api failing?"
TENANTS = ["acme", "acme-eu", "globex", "hooli", "initech", "umbrella"]
LAYOUTS = {
    "json": '{{"level": "{level}", "msg": "{text}", "ctx": {{"tenant": "{who}"}}}}',
    "logfmt": 'level={level} msg="{text}" tenant={who} id=7',
    "at the end": "[{level}] {text} tenant={who}",
    "in the message": '{{"level":"{level}","msg":"{text} tenant={who} ok"}}',
    "sentence": "[{level}] {text} for tenant {who}, in 4 ms",
}


def serve(telemetry, line_for, values=TENANTS, weights=None, every=1.0):
    """Log a request every second. `line_for` gets the value, whether it is late, and a chance."""
    chance = random.Random(3)
    for n in range(int((telemetry.end - telemetry.start) / every)):
        time, [value] = telemetry.start + n * every + 0.5, chance.choices(values, weights)
        if text := line_for(value, time >= telemetry.onset, chance.random()):
            telemetry.lines.append(LogLine(time, "api", text))
    return telemetry


def failing(fails, layout="logfmt"):
    def line(who, late, chance):
        level, text = ("error", "no charge") if fails(who, late, chance) else ("info", "charged")
        return LAYOUTS[layout].format(level=level, text=text, who=who)

    return line


def breakdowns(run):
    return [fact["labels"] for fact in run.report["evidence"] if fact["subtype"] == "breakdown"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_tenant_is_named_in_any_layout(investigate, telemetry, layout):
    serve(telemetry, failing(lambda who, late, _: late and who == "hooli", layout))

    run = investigate(QUESTION, *telemetry.flags())

    assert breakdowns(run) == [{"tenant": "hooli"}]
    assert "Only tenant hooli is affected: 100% of the new error lines" in run.report["summary"]
    assert "tenant hooli" in run.report["actions"][0]["text"]


def test_a_value_is_told_from_a_longer_one(investigate, telemetry):
    serve(telemetry, failing(lambda who, late, _: late and who == "acme"))

    [fact] = investigate(QUESTION, *telemetry.flags()).facts("api", "other")

    assert (fact["labels"], fact["during"]) == ({"tenant": "acme"}, 1)
    assert fact["before"] == pytest.approx(1 / 6, abs=0.02)


@pytest.mark.parametrize(
    ("fails", "weights", "named"),
    [
        (lambda who, late, x: late and x < 0.3, None, None),
        (lambda who, late, x: late and x < 0.3, [80, 4, 4, 4, 4, 4], None),
        (lambda who, late, x: late and who == "acme" and x < 0.3, [60, 8, 8, 8, 8, 8], "acme"),
        (lambda who, late, x: late and who in ("globex", "hooli"), None, "globex, hooli"),
        (lambda who, late, x: who == "umbrella" or (late and who == "hooli"), None, "hooli"),
        (lambda who, late, x: who == "umbrella" or (late and x < 0.5), None, None),
    ],
    ids=["even", "even with a giant", "the giant", "two", "beside a chronic one", "only chronic"],
)
def test_a_value_is_compared_with_its_share_before(investigate, telemetry, fails, weights, named):
    run = investigate(QUESTION, *serve(telemetry, failing(fails), weights=weights).flags())

    assert run.report["verdict"] != "healthy"
    assert breakdowns(run) == ([{"tenant": named}] if named else [])


def test_a_field_that_describes_the_failure_is_not_named(investigate, telemetry):
    def line(who, late, chance):
        if late and chance < 0.3:
            return "level=error msg=failed status=500 logger=tax upstream=tax-1 path=/a"
        return f"level=info msg=served status=200 logger={'tax' if chance > 0.9 else 'web'} path=/a"

    assert breakdowns(investigate(QUESTION, *serve(telemetry, line).flags())) == []


def test_a_field_with_very_many_values_is_passed_over(investigate, telemetry):
    values = ["acme"] * 20 + [f"t{n}" for n in range(400)]
    serve(telemetry, failing(lambda who, late, _: late and who == "acme"), values, every=0.5)

    assert breakdowns(investigate(QUESTION, *telemetry.flags())) == []


@pytest.mark.parametrize(("canary_share", "named"), [(0.2, [{"version": "2.0"}]), (1, [])])
def test_a_canary_is_named_but_a_whole_release_is_not(investigate, telemetry, canary_share, named):
    def line(turn, late, chance):
        is_new = late and turn < 10 * canary_share
        level = "error" if is_new and chance < 0.5 else "info"
        return f"level={level} msg=done version={'2.0' if is_new else '1.9'}"

    run = investigate(QUESTION, *serve(telemetry, line, range(10)).flags())

    assert breakdowns(run) == named
    assert ("away from version 2.0" in run.report["actions"][0]["text"]) == bool(named)


def test_slow_requests_are_broken_down_in_a_sample(investigate, telemetry):
    def line(who, late, chance):
        took = (900 if late and who == "hooli" else 20) + 10 * chance
        return f"level=info msg=served tenant={who} duration_ms={took:.0f}"

    serve(telemetry, line).service("api", latency_p99_seconds=0.9)
    run = investigate("why is api slow?", *telemetry.flags())

    assert "Only tenant hooli is affected: 100% of the slow requests in a" in run.report["summary"]


def test_a_secret_is_not_named(investigate, telemetry):
    keys = [f"sk-live-{letter * 3}9fQ2xLm4Zp8Rt6Vw1" for letter in "abcd"]

    def line(key, late, _):
        return f"level={'error' if late and key == keys[0] else 'info'} msg=done api_key={key}"

    run = investigate(QUESTION, *serve(telemetry, line, keys).flags())

    assert run.report["verdict"] == "incident"
    assert "9fQ2" not in run.out
    assert breakdowns(run) == []


def test_loki_counts_a_field_and_a_replay_says_the_same(investigate, loki, tmp_path):
    telemetry = Telemetry(tmp_path, ONSET - 100 * DAY)
    servers.push(loki, serve(telemetry, failing(lambda who, late, _: late and who == "acme")).lines)
    when = ("--at", int(telemetry.onset), "--now", int(telemetry.end))

    run = investigate(QUESTION, "--loki", loki, *when, "--record", tmp_path / "kept")

    [fact] = run.facts("api", "other")
    assert (fact["labels"], fact["during"]) == ({"tenant": "acme"}, 1)
    assert '|= "tenant=acme "' in fact["query"]
    replay = investigate(QUESTION, "--from", tmp_path / "kept")
    assert replay.report["summary"] == run.report["summary"]


def test_a_label_of_a_loki_stream_can_hold_the_harm(investigate, loki, tmp_path):
    telemetry = Telemetry(tmp_path, ONSET - 103 * DAY)
    for zone in ("a", "b", "c"):
        telemetry.lines.clear()
        texts = {True: "ERROR charge failed", False: "INFO charged"}
        serve(telemetry, lambda _, late, x, bad=zone == "b", t=texts: t[bad and late], every=3)
        servers.push(loki, telemetry.lines, zone=zone)
    when = ("--at", int(telemetry.onset), "--now", int(telemetry.end))

    assert breakdowns(investigate(QUESTION, "--loki", loki, *when)) == [{"zone": "b"}]


@given(st.text(st.sampled_from('ab =:"\\{},.tenant\n'), max_size=80))
def test_the_text_that_selects_a_field_is_in_its_line(text):
    for field in fields_in(LogLine(0, "api", text)).values():
        assert field.text + field.after in text
        assert field.value in field.text
