import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.service_names import ServiceNames

KNOWN = ["order-service", "order-history", "CartService", "api", "api-2", "inventory_svc", "支付"]
NAMES = ServiceNames(KNOWN, {"订单服务": "orders", "the basket": "CartService", "x": "gone"})


@pytest.mark.parametrize(
    ("question", "services"),
    [
        ("why was Order Service slow?", ["order-service"]),
        ("orders are failing", ["order-service"]),
        ("is ORDER_SERVICE's pool full", ["order-service"]),
        ("order history and the cart", ["order-history", "CartService"]),
        ("api-2 is down", ["api-2"]),
        ("inventories?", ["inventory_svc"]),
        ("订单服务为什么变慢了", ["order-service"]),
        ("支付服务和order-service很慢", ["支付", "order-service"]),
        ("is the basket ok", ["CartService"]),
        ("rapid reordering at the border, in order to test x", []),
    ],
)
def test_names_in_a_question(question, services):
    assert NAMES.named_in(question) == services


def test_the_closest_spelling_wins():
    names = ServiceNames(["order", "orders", "order-service"], {})

    assert names.resolve("Orders") == ["orders"]
    assert names.resolve("order service") == ["order-service"]


def test_a_misspelt_name_is_not_guessed_but_has_neighbours():
    assert NAMES.resolve("ordr-service") == []
    assert NAMES.nearest("ordr-service")[0] == "order-service"
    assert NAMES.unknown_in("is ordr-service or cart-service slow?") == ["ordr-service"]


@given(st.text(), st.lists(st.text(min_size=1), max_size=4))
def test_only_known_names_are_found_and_each_finds_itself(question, known):
    names = ServiceNames(known, {})

    assert set(names.named_in(question)) <= set(known)
    assert all(names.resolve(name) == [name] for name in known)


@pytest.mark.parametrize(
    ("question", "services"),
    [
        ("users are seeing a blank page", []),
        ("Users can't log in", []),
        ("a user says the cart is empty", ["cart"]),
        ("cart is slow for some EU users", ["cart"]),
        ("timing out for users", []),
        ("how many users were affected?", []),
        ("customers report 500s", []),
        ("用户看到白屏", []),
        ("users is slow", ["user-service"]),
        ("is users down?", ["user-service"]),
        ("p99 of users", ["user-service"]),
        ("and users?", ["user-service"]),
        ("users say our user service is down", ["user-service"]),
        ("all user-service pods restarted", ["user-service"]),
        ("用户服务很慢", ["user-service"]),
    ],
)
def test_people_are_not_the_service_that_is_named_after_them(question, services):
    names = ServiceNames(["user-service", "customers", "cart"], {})

    assert names.named_in(question) == services
