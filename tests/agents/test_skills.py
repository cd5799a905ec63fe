import pytest


@pytest.fixture
def skill(home):
    def write(folder, text, encoding="utf-8"):
        path = home / "skills" / folder / "SKILL.md"
        path.parent.mkdir(parents=True)
        path.write_bytes(text.encode(encoding))

    return write


def test_a_role_gets_only_skills_that_are_meant_for_it_and_match(failing_api, model, skill):
    skill(
        "locks",
        "---\r\nagents: log-agent\r\nkeywords: lock wait, 503\r\n---\r\nAsk DBAs.",
        "utf-8-sig",
    )
    skill("kafka", "---\nagents: [log-agent]\nkeywords: [kafka]\n---\nCheck the brokers.")

    report = failing_api().report

    assert {asked.role for asked in model.requests if "Ask DBAs." in asked.text} == {"log-agent"}
    assert not any("brokers" in asked.text or "sawtooth" in asked.text for asked in model.requests)
    assert report["model"]["skills"] == ["escalation", "locks", "metric-definitions"]


def test_the_users_skill_replaces_a_built_in_one(failing_api, model, skill):
    skill(
        "ours", "---\nname: escalation\nagents: [summary]\nkeywords: [broke]\n---\nPage the lead."
    )

    failing_api()

    text = model.asked("summary")[0].text
    assert "Page the lead." in text
    assert "Mitigate before" not in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Just text.", "needs front matter"),
        ("---\nagents: [summary]\n---\nx", "keywords: Field required"),
        ("---\nagents: [summary\n---\nx", "line 1"),
    ],
)
def test_a_broken_skill_is_named_and_skipped(failing_api, model, skill, text, expected):
    skill("bad", text)

    run = failing_api()

    assert not run.report["degraded"]
    assert "bad/SKILL.md" in run.gaps
    assert expected in run.gaps
