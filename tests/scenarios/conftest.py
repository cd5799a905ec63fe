import gc
from itertools import product

import pytest

from tests.support.simulated import NOISE_LEVELS, SIZES, Setting

# Every size and every noise level, in half the time that all their pairs take.
QUICK = [Setting(8, 2.5), Setting(20, 1), Setting(60, 2.5)]


def pytest_generate_tests(metafunc):
    if "setting" in metafunc.fixturenames:
        rounds = range(metafunc.config.getoption("--seeds") or 0)
        settings = [Setting(*values) for values in product(SIZES, NOISE_LEVELS, rounds)]
        metafunc.parametrize("setting", settings or QUICK, ids=str)


@pytest.fixture(autouse=True)
def seldom_collecting():
    """As the command does, since these runs make many objects and little garbage."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*usual)
