from tests.support.simulated import NOISE_LEVELS, SIZES, Setting


def pytest_generate_tests(metafunc):
    if "setting" in metafunc.fixturenames:
        rounds = range(metafunc.config.getoption("--seeds") or 1)
        settings = [Setting(s, noise, n) for s in SIZES for noise in NOISE_LEVELS for n in rounds]
        metafunc.parametrize("setting", settings, ids=str)
