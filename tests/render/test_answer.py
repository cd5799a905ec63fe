import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from opsagent.domain.answer import Answer, Citation, Part
from opsagent.domain.evidence import Gap
from opsagent.render.answer import answer_text

COMMAND = "kubectl -n shop rollout undo deployment/orders " + "--to-revision=12  " * 4 + "--wait"


def part(text, role="knowledge", **fields):
    return Part(role=role, question=f"for {role}", text=text, **fields)


def render(*parts, columns=100, verbose=False, **fields):
    route = tuple(part.role for part in parts)
    answer = Answer(
        question="q",
        answer="a",
        route=route,
        hops=len(parts),
        parts=parts,
        timezone="UTC",
        **fields,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", str(columns))
        return answer_text(answer, verbose, io.StringIO())


@pytest.mark.parametrize(
    ("left", "stage", "columns", "beside"),
    [
        ("先重启", 1, 140, True),
        ("先重启", 1, 80, False),
        ("先重启", 2, 140, False),
        ("先重启" + "\nthen wait" * 30, 1, 140, False),
        (f"先重启\n    {COMMAND}", 1, 140, True),
        (f"先重启\n    {COMMAND} \\\n    --dry-run", 1, 140, False),
        ("先重启" + f"\n    {COMMAND}" * 4, 1, 140, False),
    ],
)
def test_only_small_independent_answers_stand_side_by_side(left, stage, columns, beside):
    text = render(part(left), part("It is 2%.", "query", stage=stage), columns=columns)
    lines = text.splitlines()
    (line,) = (line for line in lines if "It is 2%." in line)
    assert ("先重启" in line) == beside
    assert cell_len(line.removesuffix("It is 2%.")) == (72 if beside else 0)


@pytest.mark.parametrize("form", ["```sh\n{}\n```", "    {}", "$ {}", "Run `{}` and wait."])
def test_a_command_is_never_folded(form):
    assert COMMAND in render(part("First:\n" + form.format(COMMAND)), columns=60)


def test_a_command_too_long_for_its_column_goes_below_the_columns():
    text = render(part(f"Run:\n    {COMMAND}\nWait."), part("It is 2%.", "query"), columns=140)
    assert text.index("(1) below") < text.index("Wait.") < text.index(f"(1) {COMMAND}")


@given(
    st.lists(st.sampled_from(["word ", "连接池", "，", "[red]", "\n", "\n- ", "x "]), max_size=90)
)
def test_folding_loses_nothing(pieces):
    text = "A " + "".join(pieces)
    assert "".join(render(part(text), columns=50).split()) == "".join(text.split())


def test_sentences_are_folded_under_their_bullet():
    lines = render(part("- " + "连接池耗尽 and more " * 12), columns=50).splitlines()
    assert max(map(cell_len, lines)) <= 50
    assert {line[:2] for line in lines[1:]} == {"  "}


def test_text_cannot_drive_the_terminal():
    hostile = "[bold]x[/bold] \x1b]0;title\x07\x1b[2J"
    cited = Citation(kind="runbook", text=f"a.md {hostile}")
    text = render(part(hostile, citations=(cited,)), gaps=(Gap(text=hostile),))
    assert text.count("[bold]x[/bold]") == 3
    assert "\x1b" not in text


def test_a_model_s_words_are_marked_and_verbose_adds_the_route():
    parts = part("One.", by_model=True), part("Two.", "query"), part("", "human", stage=2)
    assert render(*parts).count("Worded by the model.") == 1
    assert "route" not in render(*parts)
    route = "route: knowledge + query → human · 3 hops · skills: pools"
    assert route in render(*parts, verbose=True, skills=("pools",))
