import re

from hypothesis import given
from hypothesis import strategies as st

from opsagent.sources.loki.logql import shards


@given(
    st.dictionaries(st.text("ab.|\\\n订", min_size=1, max_size=5), st.integers(1, 3)),
    st.integers(3, 9),
)
def test_each_value_is_in_one_shard_and_no_shard_is_over_the_limit(series, limit):
    groups = [{v for v in series if re.fullmatch(pattern, v)} for pattern in shards(series, limit)]

    assert sorted(value for group in groups for value in group) == sorted(series)
    assert all(sum(series[value] for value in group) <= limit for group in groups)
