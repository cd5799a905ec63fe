import pytest


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("opsagent.http.client._FIRST_WAIT_SECONDS", 0.002)
