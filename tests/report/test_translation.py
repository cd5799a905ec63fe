"""A Chinese question, with a scripted model that puts one Chinese word for each English one."""

import re
import threading

import pytest

from opsagent.report.translation import is_chinese
from tests.support.scripted_model import (
    calling,
    plan,
    refusing,
    sound_finding,
    sound_summary,
    sound_translation,
)
from tests.support.telemetry import DEMO_FLAGS

QUESTION = "昨晚 22 点订单服务为什么变慢了？"
DEMO = (QUESTION, "--demo", *DEMO_FLAGS)
NO_SUMMARY = {"conclusion": {"text": "", "evidence": []}}
# English has these in nearly every sentence, and no name or label is one of them.
ENGLISH = re.compile(r"\b(the|of|and|from|at|to|in|was|rose|confidence|Evidence|Timeline)\b")


def own_words(view, out):
    """Return a view without what it quotes: log lines, queries, runbooks and past incidents."""
    if view == "html":
        kept = "timeline|impact|signals|actions|inferred|ruled-out|suspects|not-seen|evidence"
        parts = re.findall(
            rf'<header>.*?</header>|<section id="(?:{kept})">.*?</section>', out, re.S
        )
        out = re.sub(r"<[^>]*>", " ", " ".join(parts)).replace("&#34;", '"')
    elif view == "markdown":
        out = re.sub(r"(?s)````.*?````", "", out)
        out = re.sub(
            r"## (评分|运维手册|相似故障|日志示例|查询)\n.*?(?=\n## |\Z)", "", out, flags=re.S
        )
    return re.sub(r'"[^"]*"', "", out)


@pytest.mark.parametrize("view", ["terminal", "markdown", "html"])
def test_the_views_are_in_chinese_with_the_figures_of_the_rules(investigate, model, view):
    model.script("planner", plan())  # the scripted workers write English
    model.script("summary", NO_SUMMARY)

    out = investigate(*DEMO, "--format", view).out

    assert not ENGLISH.findall(own_words(view, out))
    assert all(
        text in out for text in ("故障", "连接池", "时间线", "order-service", "2.14.0", "209 ms")
    )


def test_the_model_sees_no_value_and_translates_while_it_sums_up(investigate, model):
    meeting = threading.Barrier(2, timeout=30)
    model.script("summary", lambda asked: (meeting.wait(), sound_summary)[1])
    model.script("translator", lambda asked: (meeting.wait(), sound_translation)[1])

    report = investigate(*DEMO).report

    lines = model.asked("translator")[0].body["messages"][1]["content"]
    assert not re.search(r"\d|order-service|Hikari", re.sub(r"(?m)^\d+\. |\{\w+}", "", lines))
    assert (report["degraded"], report["model"]["language"]) == (False, "zh")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: re.sub(r"\{\w+}", "", text, count=1),
        lambda text: f"{text}，共 500 次",
        lambda text: f"{text}，慢了三倍",
        lambda text: f"{text}，请运行 rm",
        lambda text: f"{text}，一切正常",
    ],
    ids=["a value lost", "digits", "a number in words", "a command", "an all-clear"],
)
def test_a_line_that_is_changed_stays_english_and_is_counted(failing_api, model, spoil):
    def translation(asked):
        first, *rest = sound_translation(asked)["lines"]
        return {"lines": [first | {"text": spoil(first["text"])}, *rest]}

    model.script("planner", {"tasks": []})
    model.script("translator", translation)
    model.script("summary", NO_SUMMARY)

    report = failing_api(about="api 为什么报错？").report

    translated = [translation["source"] for translation in report["model"]["translations"]]
    assert report["summary"] not in translated
    assert report["actions"][0]["text"] in translated
    assert report["model"]["dropped_sentences"] == 2  # with the empty conclusion


def test_if_it_fails_the_report_is_whole_and_says_so(failing_api, model):
    model.script("translator", refusing(400, "no"))

    run = failing_api(about="api 为什么报错？")

    assert run.report["verdict"] == "incident"
    assert "The model failed as translator" in run.gaps


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("checkout 的 p99 latency 很高", True),
        ("why does checkout log 连接池已满?", False),
        ("注文サービスが遅いのはなぜ？", False),
    ],
)
def test_the_language_of_a_question(question, expected):
    assert is_chinese(question) is expected


def test_a_whole_log_line_is_not_sent_to_be_translated(investigate, model):
    search = calling("search_logs", service="order-service", keyword="Hikari")
    model.script("log-agent", search, sound_finding)

    investigate(*DEMO)

    assert re.search(r"(?m)logged at \{t1}: \{q2}$", model.asked("translator")[0].text)
