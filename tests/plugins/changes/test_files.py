import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.plugin import ChangeKind
from opsagent_changes.feeds import kind_in, versions_in
from opsagent_changes.model import ChangeRecord
from opsagent_changes.sweep import merge_changes

WHEN = "2026-02-10T11:57:00Z"
LINE = f'{{"time": "{WHEN}", "service": "API", "version": 1.10, "previous": "1.9"}}'


@pytest.fixture
def ask(investigate, telemetry):
    def run(name, text):
        flags = telemetry.service("api", error_ratio=0.2).flags()
        (telemetry.folder / name).write_text(text)
        return investigate("what broke?", *flags)

    return run


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("changes.csv", f"time,service,version,previous\n{WHEN},api,1.10,1.9\n"),
        ("export.csv", f"Deploys\nService;Timestamp;Version;Previous\napi-service;{WHEN};1.10;1.9"),
        ("changes.jsonl", f"# exported\n{LINE}\n{LINE}\n"),
        ("changes.jsonl", f"{LINE},\n"),
        ("deploys.json", json.dumps([json.loads(LINE, parse_float=str)], indent=2)),
    ],
)
def test_each_format_gives_the_same_change(ask, name, text):
    run = ask(name, text)

    assert [fact["statement"] for fact in run.facts("api", "change")] == [
        "release 1.10 (was 1.9) at 11:57"
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("changes.jsonl", json.dumps({"time": WHEN, "service": "api", "line": "deployed"})),
        ("releases.jsonl", LINE.replace('"previous"', '"message"')),
        ("more.csv", f"time,service,version,cpu_usage\n{WHEN},api,2,0.3"),
        ("changes.csv", f"time,service,metric,value\n{WHEN},api,changes,3"),
    ],
)
def test_logs_and_metrics_are_never_claimed(ask, name, text):
    assert "change-agent" not in [task["agent"] for task in ask(name, text).report["tasks"]]


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        ('{"time": "soon", "service": "api"}', "'soon' is not a date"),
        (f'{{"time": "{WHEN}"}}', "it names no service"),
        (f'{{"time": "{WHEN}", "service": "api", "kind": "party"}}', "'party' is none of release"),
        ('{"time": ', "it is not valid JSON"),
        ("[1]", "it is not a JSON object"),
    ],
)
def test_a_bad_line_costs_only_itself(ask, bad, why):
    run = ask("changes.jsonl", f"{LINE}\n{bad}\n")

    assert run.cause == ("api", "change")
    assert "line 2: " in run.gaps
    assert why in run.gaps


def test_a_description_is_masked_and_cannot_drive_the_terminal(ask):
    fields = {"time": WHEN, "service": "api", "description": "\x1b[2Jset password=hunter2xyz"}

    statement = ask("changes.jsonl", json.dumps(fields)).facts("api", "change")[0]["statement"]

    assert statement == "a release at 11:57: set password=[masked]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Deployed api v1.5.0 to production in 3.5 s", ("release", "v1.5.0", None)),
        ("api rolled back from 1.5.0 to 1.4.2-rc.1", ("release", "1.4.2-rc.1", "1.5.0")),
        ("release 1.4 -> 1.5", ("release", "1.5", "1.4")),
        ("Scaled api-2 from 6 to 2 replicas at 12:00", ("scaling", "2", "6")),
        ("feature flag new-cart on", ("configuration", None, None)),
    ],
)
def test_kinds_and_versions_are_read_from_words(text, expected):
    assert (kind := kind_in(text), *versions_in(text, kind)) == expected


@given(st.text("v0123456789.-> tofrm", max_size=40), st.sampled_from(ChangeKind))
def test_a_version_is_always_a_part_of_the_text(text, kind):
    assert all(version in text for version in versions_in(text, kind) if version)


@given(st.lists(st.integers(0, 120), min_size=3, max_size=3), st.randoms())
def test_witnesses_of_a_release_and_its_rollback_make_two_changes(delays, rng):
    records = [
        ChangeRecord(time=start + delay, kind="release", service="api", witness=str(n), **fields)
        for start, old, new in ((0, "1", "2"), (400, "2", "1"))
        for n, (delay, fields) in enumerate(
            zip(
                delays,
                [{"vague": True}, {"version": f"v{new}"}, {"version": new, "previous": old}],
                strict=True,
            )
        )
    ]
    rng.shuffle(records)

    merged = merge_changes(records)
    found = [(change.time, change.version.lstrip("v"), change.previous) for change in merged]

    assert found == [(min(delays), "2", "1"), (400 + min(delays), "1", "2")]
