import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.evaluation.cases import CaseAnswer, CaseQuestion, LabelError, read_label
from tests.support.telemetry import ONSET


def read(folder, content):
    if isinstance(content, dict):
        content = json.dumps({"root_cause_service": "api"} | content).encode()
    (folder / "case.json").write_bytes(content)
    return read_label(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_service_is_enough(tmp_path, encoding):
    content = '{"root_cause_service": "订单", "ticket": 7, "onset": null}'.encode(encoding)

    assert read(tmp_path, content) == (CaseQuestion(), CaseAnswer("订单"))


@pytest.mark.parametrize(
    "label",
    [
        {"onset": "2026-02-10T12:00:00Z"},
        {"onset": "2026-02-10 12:00 UTC"},
        {"onset": "2026-02-10T13:00:00.000+01:00"},
        {"onset": "2026-02-10 13:00", "timezone": "Europe/Berlin"},
        {"onset": ONSET},
    ],
)
def test_times(tmp_path, label):
    assert read(tmp_path, label)[1].onset == ONSET


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"fault": "cpu"}', '"root_cause_service" is missing'),
        (b'{"root_cause_service": "a",\n}', "line 2"),
        (b'{"root_cause_service": "a", "root_cause_service": "b"}', "given twice"),
        (b'{"root_cause_service": "\xe9"}', "not UTF-8"),
        (b"[]", "no JSON object"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        ({"root_cause_service": ""}, "empty"),
        ({"root_cause_service": "null"}, "without quotes"),
        ({"root_cause_service": ["a", "b"]}, "not text"),
        ({"askAt": "2026-02-10T12:00:00Z"}, 'Did you mean "ask_at"'),
        ({"ask_at": "yesterday"}, '"ask_at" is "yesterday"'),
        ({"ask_at": "2026-02-10T12:00:00"}, "no offset"),
        ({"ask_at": "2026-02-10", "timezone": "UTC"}, "no time of day"),
        ({"onset": "2026-10-25T02:30", "timezone": "Europe/Berlin"}, "clocks changed"),
        ({"timezone": "Mars"}, "not a known time zone"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(LabelError, match=r"case\.json") as raised:
        read(tmp_path, content)

    assert message in str(raised.value)


VALUES = st.one_of(
    st.none(), st.booleans(), st.floats(), st.text(), st.datetimes().map(lambda t: f"{t}Z")
)
KEYS = st.sampled_from(["root_cause_service", "fault", "onset", "ask_at", "timezone", "question"])


@given(st.dictionaries(KEYS, VALUES))
def test_any_label_is_read_or_refused(tmp_path_factory, label):
    with suppress(LabelError):
        question, answer = read(tmp_path_factory.getbasetemp(), label)
        assert (answer.service is None) == (label.get("root_cause_service", "") is None)
        assert all(time is None or time >= 0 for time in (question.at, answer.onset))
