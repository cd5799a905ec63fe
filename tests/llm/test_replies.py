import json

from hypothesis import given
from hypothesis import strategies as st

from opsagent.llm.client import json_objects, read_reply

keys = st.sampled_from(["content", "tool_calls", "function", "name", "arguments", "id", "text"])
values = st.recursive(
    st.none() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@given(values, values)
def test_any_message_is_read_or_refused_and_can_be_sent_back(message, usage):
    body = json.dumps({"choices": [{"message": message}], "usage": usage}).encode()
    try:
        reply = read_reply(body, tools_offered=True)
    except ValueError:
        return
    for call in reply.as_message().get("tool_calls", ()):
        assert isinstance(json.loads(call["function"]["arguments"]), dict)


@given(st.text(st.characters(exclude_characters="{")), st.dictionaries(keys, values), st.text())
def test_an_object_is_found_in_any_prose(before, content, after):
    assert next(json_objects(before + json.dumps(content) + after)) == content
