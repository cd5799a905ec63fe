import random
from collections import Counter
from string import ascii_lowercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent_traces.operations import templates


def words(count, shortest=3, longest=9):
    rng = random.Random(1)
    lengths = (rng.randint(shortest, longest) for _ in range(count))
    return ["".join(rng.choices(ascii_lowercase, k=length)) for length in lengths]


@pytest.mark.parametrize(
    "form",
    ["GET /u/{0}", "load {0}", "job-{0}", "cache.get:{0}", "GET /u/{0}/cart/{0}?v={0}", "{0}"],
)
def test_ids_of_letters_are_found_from_the_data(form):
    names = Counter(form.format(word) for word in words(40))

    assert set(templates(names).values()) == {form.format("{id}")}


def test_ids_that_recur_are_known_by_their_length():
    assert set(templates({f"load {word}": 50 for word in words(20, 8, 8)}).values()) == {
        "load {id}"
    }


def test_operations_stay_apart_beside_ids():
    names = {f"{verb}_{word}": 1 for word in words(40) for verb in ("load", "save")}

    found = set(templates(names | {"load_all": 30}).values())

    assert found == {"load_{id}", "save_{id}", "load_all"}


def test_many_real_operations_keep_their_names():
    common, rare = words(60)[:45], words(60)[45:]
    names = {f"GET /api/{word}": 2 if word in rare else 20 for word in common + rare}

    assert templates(names) == {name: name for name in names}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.text("ab1/-{} ", max_size=8), st.integers(1, 9), max_size=40))
def test_templates_do_not_depend_on_the_order_of_names(names):
    assert templates(names) == templates(dict(reversed(names.items())))
