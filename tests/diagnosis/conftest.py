import pytest


@pytest.fixture
def ask(investigate, telemetry):
    return lambda *flags, about="what broke?": investigate(about, *telemetry.flags(), *flags)
