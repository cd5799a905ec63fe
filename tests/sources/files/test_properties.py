import json
from datetime import UTC, datetime
from unittest.mock import MagicMock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.analysis.logs.levels import RULES
from opsagent.domain.logs import LineFilter, LineKind, LineRequest, LogLine
from opsagent.errors import UsageError
from opsagent.sources.files import input, log_spool
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.log_lines import LogBatchParser
from opsagent.sources.files.numbers import Numbers
from opsagent.util.units import Span
from tests.support.scanned_logs import ScannedLogs

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
NOON = 1770724800
SPELLINGS = (
    *("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%d/%b/%Y:%H:%M:%S +0000"),
    *("%a, %d %b %Y %H:%M:%S GMT", "%B %d, %Y %I:%M:%S %p", "%a %b %d %H:%M:%S UTC %Y"),
)


@quick
@given(st.integers(10**9, 4 * 10**9))
def test_a_time_reads_the_same_in_any_unit_and_spelling(seconds):
    moment = datetime.fromtimestamp(seconds, UTC)
    written = [*(str(seconds * 1000**n) for n in range(4)), *map(moment.strftime, SPELLINGS)]

    assert set(map(Dates(UTC, NOON).read, written)) == {seconds}


@quick
@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_reads_the_same_with_any_marks(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))

    assert Numbers(";").read(text) == (cents / 100, None)


@quick
@given(st.lists(st.integers(1000, 10**7), max_size=5), st.integers(0, 999), st.sampled_from(",;\t"))
def test_a_leading_zero_settles_the_decimal_mark(others, small, delimiter):
    thousandths = [*others, small]
    for mark in ",.":
        cells = [f"{value / 1000:.3f}".replace(".", mark) for value in thousandths]
        numbers = Numbers(delimiter, lambda cells=cells: ((None, cell) for cell in cells))

        assert [numbers.read(cell)[0] for cell in cells] == [n / 1000 for n in thousandths]


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        (";", ["1,850", "120"]),
        (",", ["1,850"]),
        (";", ["1.850"]),
        ("\t", ["1,850", "0,5", "0.5"]),
    ],
)
def test_a_mark_is_refused_if_the_signs_disagree(delimiter, cells):
    with pytest.raises(input.AmbiguousError):
        Numbers(delimiter, lambda: ((None, cell) for cell in cells)).read(cells[0])


words = st.sampled_from([*RULES[LineKind.TROUBLE].hints, "ERROR ", "INFO ", "level=", "\n", "é"])
texts = st.lists(words | st.text(max_size=3), max_size=4).map("".join)
log_lines = st.builds(
    LogLine, st.integers(NOON, NOON + 9), st.sampled_from("ab"), texts, st.just("")
)


@quick
@given(st.lists(log_lines, min_size=1, max_size=12), words)
def test_the_spool_answers_as_a_plain_scan_does(opened, lines, word):
    lines = [LogLine(NOON - 1, "a", "first"), *lines]
    records = [{"time": line.time, "service": line.service, "line": line.text} for line in lines]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_spool, "_CHUNK_BYTES", 300)
        patch.setattr(log_spool, "learn_level_layout", lambda sample: None)
        spooled = opened({"x.jsonl": "\n".join(map(json.dumps, records))}).sources.logs
    scanned = ScannedLogs("x", lines)
    filters = [*map(LineFilter, LineKind), LineFilter(services=("a",), contains=(word,))]
    span, context = Span(NOON, NOON + 8), MagicMock()
    requests = [LineRequest(span, line_filter, 3) for line_filter in filters]

    assert spooled.count(span, 2, filters, context) == scanned.count(span, 2, filters, context)
    assert spooled.read(requests, context) == scanned.read(requests, context)


@quick
@given(st.lists(st.text(max_size=9), min_size=1, max_size=5), st.integers(60, 99))
def test_an_answer_reads_the_same_wherever_its_blocks_end(opened, texts, block):
    values = [[str((NOON + n) * 10**9), text] for n, text in enumerate(texts)]
    result = [
        {"values": values, "stream": {"app": "a"}},
        {"stream": {"app": "b"}, "values": values},
    ]
    answer = json.dumps({"data": {"resultType": "streams", "took": 1.25e-9, "result": result}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(input, "_BLOCK_BYTES", block)
        found = opened({"x.json": answer}).lines

    assert found == [(NOON + n, app, text) for n, text in enumerate(texts) for app in "ab"]


stamps = st.sampled_from(
    ["2026-02-10T12:00:00.5Z", "2026-02-10 12:00:00,25", "2026-02-30 12:00:00"]
)
tails = st.lists(
    st.sampled_from(
        [
            *' "\t',
            "stdout F ",
            "stderr P ",
            "PM ",
            "    INFO",
            "2026 ",
            "+0100 ",
            "CET ",
            '{a="b"} ',
            "app=c ",
            "s_a.1.k2x9f0a1b2c3@n | ",
        ]
    ),
    max_size=3,
).map("".join)
FORMS = (
    *("%s %s", "[pod/a-0/b] %s %s", 'ts="%s" %s', "\tat %s %s", '{"ts":"%s","app":"%s"}'),
    '{"time":"%s","stream":"stdout","log":"%s"}',
    *("<27>%s host app[1]: %s", "%s host app[1]: %s", "INFO [a 1] %s %s", "[%s] %s", "a | %s %s"),
)


@settings(quick, max_examples=300)
@given(st.sampled_from(FORMS), st.lists(st.tuples(stamps, tails), min_size=1, max_size=3))
def test_a_batch_reads_as_its_lines_do_one_by_one(opened, form, parts):
    lines = [form.removeprefix("\tat ") % ("2026-02-10T11:00:00Z", "up")] * 3
    lines += [form % part for part in parts]
    files = {"api.log": "\n".join(lines) + "\n"}
    together = opened(files)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LogBatchParser, "read", lambda self, lines: [None] * len(lines))
        singly = opened(files)

    assert (together.lines, together.notes) == (singly.lines, singly.notes)


SAMPLES = (
    '{"data":{"resultType":"matrix","result":[{"metric":{"le":"1"},"values":[[1770724800,"1"]]}]}}',
    '{"time":1770724800,"service":"a","labels":{"pod":"b"},"line":"up"}',
    '[pod/a-0/b] 10/02/2026 12:00:00 +0100 {app="a"} up\n\tat a.B',
    'Time;"{app=""a""}"\n13.02.2026 12:00;1.234,5 ms\n',
    "time,service,metric,value\n1770724800,a,cpu,1\n",
    "time,pod,status,unit,requests,p99\n1770724800,a,200,ms,9,1\n1770724860,b,500,s,1,2\n",
    "Time,a 200,a 503,a 503\n1770724800,1,2%,3\n1770724860,1,2,\n",
)
scraps = st.lists(st.sampled_from([*'{}[]",;:\n\0 9-é', "null", "1e999"]), max_size=3).map("".join)


@settings(quick, max_examples=200)
@given(st.sampled_from(SAMPLES), st.integers(0, 95), st.integers(0, 12), scraps)
def test_a_damaged_file_is_read_or_refused_by_name(opened, sample, at, cut, scrap):
    try:
        outcome = (
            opened({"latency.txt": sample[:at] + scrap + sample[at + cut :]}).sources.all[0].name
        )
    except UsageError as error:
        outcome = error.problem

    assert "latency.txt" in outcome


def test_a_point_between_commas_is_decimal_beside_whole_numbers():
    assert Numbers(",", lambda: [(None, "1.850"), (None, "120")]).read("1.850") == (1.85, None)
