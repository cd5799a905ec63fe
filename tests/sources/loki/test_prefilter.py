from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.logs.levels import RULES
from opsagent.domain.logs import LineKind
from opsagent.sources.loki.prefilter import prefilter

HINTS = RULES[LineKind.FAILURE].hints
TEXTS = st.text("abE ", min_size=1, max_size=9)


@given(st.lists(TEXTS, min_size=1, max_size=12), st.lists(TEXTS, max_size=8))
def test_every_word_contains_one_of_the_texts(words, sample):
    texts = prefilter(tuple(words), tuple(sample))

    assert not texts or all(any(text in word for text in texts) for word in words)


def test_ordinary_lines_are_passed_over_with_fewer_texts():
    lines = tuple(f"level=info msg=served path=/orders/{n} status=200" for n in range(100))

    texts = prefilter(HINTS, (*lines, "level=error msg=refused"))

    assert 0 < len(texts) < len(HINTS) / 2
    assert sum(any(text in line for text in texts) for line in lines) <= 2


def test_nothing_is_chosen_without_an_ordinary_line():
    assert prefilter(HINTS, ()) == prefilter(HINTS, ("it failed",)) == ()
