import pytest

from opsagent.supervisor.scope import is_operational


@pytest.mark.parametrize(
    ("question", "names_a_service", "expected"),
    [
        ("what happened last night?", False, True),
        ("is everything ok", False, True),
        ("customers can’t pay", False, True),
        ("502s", False, True),
        ("why is HighLatency firing?", False, True),
        ("why did HighLatency fire?", False, True),
        ("HighLatency fired, why?", False, True),
        ("昨晚出了什么问题", False, True),
        ("checkout?", True, True),
        ("why is the weather service down", True, True),
        ("why is the sky blue?", False, False),
        ("who was fired from the team?", False, False),
        ("tell me about forest fires", False, False),
        ("a recipe for a slow cooker", False, False),
        ("write a poem about orders", True, False),
        ("今天天气怎么样", False, False),
    ],
)
def test_what_is_about_operations(question, names_a_service, expected):
    assert is_operational(question, names_a_service) is expected
