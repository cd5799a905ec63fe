import promql_parser
from hypothesis import given
from hypothesis import strategies as st

from opsagent.sources.matchers import read_matcher


@given(st.text("a\"'\\}{,$ 订", max_size=8), st.sampled_from(["=", "!="]))
def test_a_value_stays_text(value, operator):
    matcher = read_matcher(f'team {operator} "{value}"')

    [parsed] = promql_parser.parse(f"up{{{matcher}}}").matchers.matchers
    assert (parsed.name, parsed.value) == ("team", value)
