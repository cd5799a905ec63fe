import pytest

from opsagent.conversation.knowledge import unsupported_content
from tests.support.scripted_model import calling, refusing

RESTART = "kubectl -n shop rollout restart deployment/CONSUMER"
SOURCE = "Wait 45 seconds, or see https://wiki/a.\n```sh\nkubectl delete pod X \\\n --dry-run\n```"


def part_of(run):
    return run.report["parts"][0]


def test_a_grounded_answer_replaces_the_quote(model, ask_it):
    answer = f"Run `{RESTART}`, and wait 45 s (S1)."
    model.script("knowledge", {"answer": answer, "citations": ["S1"]})
    run = ask_it("how do I restart the consumer?", "--demo")
    assert part_of(run)["by_model"]
    assert run.report["answer"].startswith(f"{answer}\n\nFrom consumer.md:14")
    assert run.report["skills"] == ["risky-steps"]
    assert model.requests[0].tools == {"search_runbooks", "search_incidents"}


def test_it_searches_in_other_words(model, ask_it):
    search = calling("search_runbooks", words="restart consumer")
    model.script("knowledge", search, {"answer": f"`{RESTART}`", "citations": ["S1"]})
    run = ask_it("how do I kick the subscriber?", "--demo")
    assert (part_of(run)["outcome"], run.report["citations"][0]["file"]) == (
        "answered",
        "consumer.md",
    )


@pytest.mark.parametrize(
    "step",
    [
        {"answer": "Restart it.", "citations": ["S7"]},
        {"answer": "Restart it.", "citations": []},
        {"answer": "Run `kubectl delete ns shop`.", "citations": ["S1"]},
        {"answer": "It takes 90 seconds.", "citations": ["S1"]},
        refusing(401, "no"),
    ],
)
def test_otherwise_the_quote_stands(model, ask_it, step):
    model.script("knowledge", step)
    run = ask_it("how do I restart the consumer?", "--demo")
    assert not part_of(run)["by_model"]
    assert f"\n{RESTART}\n" in run.report["answer"]
    assert "model" in run.gaps


def test_a_guess_is_still_not_covered(model, ask_it):
    model.script("knowledge", {"answer": "Just reboot it.", "citations": []})
    run = ask_it("how do I restart redis?", "--demo")
    assert part_of(run)["outcome"] == "not_covered"
    assert "reboot" not in run.out


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        ("1. Run `kubectl delete pod X --dry-run`. 2. Wait 45s.", None),
        ("执行 kubectl delete pod X --dry-run，等待 45 秒。", None),
        ("See https://wiki/a.", None),
        ("Run `kubectl delete pod X`.", "a command"),
        ("Run kubectl delete pod Y.", "a command"),
        ("Then wipe --all of it", "a command"),
        ("```\nreboot\n```", "a command"),
        ("See https://wiki/b.", "an address"),
        ("Wait 45 minutes.", "a figure"),
        ("Wait 4 seconds.", "a figure"),
    ],
)
def test_grounding(answer, fault):
    assert unsupported_content(answer, SOURCE) == fault
