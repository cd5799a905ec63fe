import pytest
import tzlocal

from opsagent.errors import UsageError
from opsagent.timeparse.zones import read_zone


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("Europe/Berlin", "Europe/Berlin"),
        ("europe/berlin", "Europe/Berlin"),
        ("AMERICA/NEW_YORK", "America/New_York"),
        ("new york", "America/New_York"),
        ("utc", "UTC"),
        ("+00:00", "UTC"),
        ("+08:00", "Etc/GMT-8"),
        ("UTC+8", "Etc/GMT-8"),
        ("gmt-5", "Etc/GMT+5"),
    ],
)
def test_names(name, key):
    assert read_zone(name).key == key


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("Europe/Berln", "Europe/Berlin"),
        ("shangai", "Asia/Shanghai"),
        ("Asia/Beijing", "Asia/Shanghai"),
        ("PST", "America/Los_Angeles"),
        ("IST", "Asia/Kolkata"),
        ("+05:30", "Asia/Kolkata"),
        *[
            (name, "--tz")
            for name in ("", "Europe", "../zone", "UTC+99", "UTC-14", "a\0", "x" * 999)
        ],
    ],
)
def test_an_unknown_zone_gets_the_nearest_names(name, hint):
    with pytest.raises(UsageError, match="Unknown time zone") as refusal:
        read_zone(name)
    assert hint in refusal.value.fix


@pytest.mark.parametrize(
    ("value", "key"),
    [("Asia/Tokyo", "Asia/Tokyo"), (":Asia/Tokyo", "Asia/Tokyo"), ("CST-8", "Etc/GMT-8")],
)
def test_the_machines_zone_honours_tz(monkeypatch, value, key):
    monkeypatch.setenv("TZ", value)
    assert read_zone(None).key == key


def test_a_machine_whose_zone_cannot_be_known_uses_utc(monkeypatch):
    def conflicting():
        raise LookupError("conflicting time zone settings")

    monkeypatch.delenv("TZ", raising=False)
    monkeypatch.setattr(tzlocal, "get_localzone_name", conflicting)
    assert read_zone(None).key == "UTC"
