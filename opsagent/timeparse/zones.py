"""Looks up time zones by name, place, abbreviation or offset."""

import os
import re
import warnings
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from difflib import get_close_matches
from zoneinfo import ZoneInfo, available_timezones

import tzlocal

from opsagent.errors import UsageError
from opsagent.timeparse.tokens import BadTimeError, quote

_HOURS_EAST = {
    "utc": 0, "gmt": 0, "z": 0, "zulu": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2,
    "eet": 2, "eest": 3, "msk": 3, "wat": 1, "cat": 2, "sast": 2, "eat": 3, "pkt": 5, "npt": 5.75,
    "ict": 7, "wib": 7, "sgt": 8, "hkt": 8, "pht": 8, "myt": 8, "awst": 8, "jst": 9, "kst": 9,
    "acst": 9.5, "acdt": 10.5, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13, "brt": -3,
    "art": -3, "edt": -4, "est": -5, "cdt": -5, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8,
    "akdt": -8, "akst": -9, "hst": -10,
}  # fmt: skip
_AMBIGUOUS = {"ist", "cst", "ast", "adt", "gst", "sst", "amt", "idt", "nst"}
_US_ZONES = {
    "et": "America/New_York",
    "ct": "America/Chicago",
    "mt": "America/Denver",
    "pt": "America/Los_Angeles",
}
ABBREVIATIONS = (_HOURS_EAST.keys() | _AMBIGUOUS | _US_ZONES.keys()) - {"utc", "gmt", "z", "zulu"}
ALSO_WORDS = {"wet", "west", "cat", "eat", "art", "wat", "amt"}  # these count only in capitals

_LOCAL = "local"
PLACES = {
    "local": _LOCAL,
    "my": _LOCAL,
    "our": _LOCAL,
    "eastern": "America/New_York",
    "new york": "America/New_York",
    "central european": "Europe/Berlin",
    "central": "America/Chicago",
    "mountain": "America/Denver",
    "pacific": "America/Los_Angeles",
    "uk": "Europe/London",
    "london": "Europe/London",
    "german": "Europe/Berlin",
    "berlin": "Europe/Berlin",
    "paris": "Europe/Paris",
    "india": "Asia/Kolkata",
    "beijing": "Asia/Shanghai",
    "china": "Asia/Shanghai",
    "shanghai": "Asia/Shanghai",
    "singapore": "Asia/Singapore",
    "japan": "Asia/Tokyo",
    "tokyo": "Asia/Tokyo",
    "sydney": "Australia/Sydney",
}
CHINESE_PLACES = {
    "北京": "beijing", "中国": "beijing", "上海": "beijing", "国内": "beijing", "香港": "hkt",
    "台北": "Asia/Taipei", "新加坡": "singapore", "东京": "tokyo", "日本": "tokyo", "印度": "india",
    "伦敦": "london", "英国": "london", "柏林": "berlin", "德国": "berlin", "美东": "eastern",
    "纽约": "eastern", "美西": "pacific", "太平洋": "pacific", "本地": _LOCAL, "utc": "utc",
    # These do not name a single zone, so they are rejected.
    "美国": "美国", "欧洲": "欧洲", "服务器": "服务器",
}  # fmt: skip


def read_zone(name: str | None) -> ZoneInfo:
    """Return the zone that --tz names, or else the machine's."""
    if name is None or name.strip().lower() == _LOCAL:
        return _machine_zone()
    name = name.strip()
    offset = _parse_offset(name)
    if offset is None:
        zone = _zone_named(name)
    else:
        hours, rest = divmod(offset, timedelta(hours=1))
        # The Etc zones have whole hours only, and POSIX's sign: east is minus.
        zone = None if rest else _load_zone(f"Etc/GMT{-hours:+d}" if hours else "UTC")
    if zone is None:
        nearest = _suggest_zones(name, offset)
        hint = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
        raise UsageError(
            f"Unknown time zone {quote(name)}.",
            f"{hint}Give --tz an IANA name such as Europe/Berlin, or whole hours such as UTC+8.",
        )
    return zone


def mentioned_zone(name: str, user_zone: tzinfo, now: float) -> tzinfo:
    """Return the zone that is written next to a time, as in "3pm EST" or "9pm Lisbon time"."""
    key = name.lower()
    offset = _parse_offset(key)
    if offset is None and key in ABBREVIATIONS:
        offset = _offset_in(user_zone, key, now)
    if offset is None and key in _HOURS_EAST:
        offset = timedelta(hours=_HOURS_EAST[key])
    if offset is not None:
        return timezone(offset)
    if key in _AMBIGUOUS:
        raise BadTimeError(f"{key.upper()} names several zones, so write an offset such as UTC+8")
    name = PLACES.get(key) or _US_ZONES.get(key) or name
    zone = user_zone if name == _LOCAL else _zone_named(name)
    if zone is None:
        raise BadTimeError(f"{quote(name)} is not a known time zone")
    return zone


def _machine_zone() -> ZoneInfo:
    setting = os.environ.get("TZ", "").removeprefix(":")
    # Containers often have a POSIX rule such as CST-8, whose sign the Etc zones share.
    if posix := re.fullmatch(r"[A-Za-z]{3,5}([+-]?\d\d?)(?::00)?", setting):
        setting = f"Etc/GMT{int(posix[1]):+d}"
    if zone := _load_zone(setting):
        return zone
    try:
        with warnings.catch_warnings(action="ignore"):
            name = tzlocal.get_localzone_name()
            # An /etc/localtime that is a copy has rules but no name.
            return _load_zone(name or "") or tzlocal.get_localzone()
    except (LookupError, OSError, ValueError):
        return ZoneInfo("UTC")


def _load_zone(key: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(key) if re.fullmatch(r"[\w+/-]{1,64}", key, re.ASCII) else None
    except (LookupError, OSError, ValueError):
        return None


def _zone_named(name: str) -> ZoneInfo | None:
    """Find a zone by its IANA name in any case, or by its city alone."""
    wanted = name.lower().replace(" ", "_")
    if wanted in ("utc", "z"):
        return ZoneInfo("UTC")
    if "/" in name and not name.islower() and (zone := _load_zone(name)):
        return zone
    # Listing the zones opens every file, so it comes last.
    known = {key.lower(): key for key in sorted(available_timezones())}
    cities = (key for lower, key in known.items() if lower.endswith(f"/{wanted}"))
    return _load_zone(known.get(wanted) or next(cities, ""))


def _parse_offset(name: str) -> timedelta | None:
    match = re.fullmatch(
        r"(?:utc|gmt)? ?([+-]) ?(0?\d|1[0-4])(?::?([0-5]\d))?", name.lower(), re.ASCII
    )
    if not match:
        return None
    offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return offset if match[1] == "+" else -offset


def _offset_in(zone: tzinfo, abbreviation: str, now: float) -> timedelta | None:
    """Return the abbreviation's offset if `zone` uses that abbreviation in winter or summer."""
    year = datetime.fromtimestamp(now, UTC).year
    for month in (1, 7):
        day = datetime(year, month, 15, tzinfo=zone)
        if (day.tzname() or "").lower() == abbreviation:
            return day.utcoffset()
    return None


def _suggest_zones(name: str, offset: timedelta | None) -> list[str]:
    """Suggest up to three zones for a name that is not known."""
    wanted = name.lower()[:64]
    regional = {"pst": "pt", "pdt": "pt", "edt": "et", "cdt": "ct", "mdt": "mt"}.get(wanted, wanted)
    if place := PLACES.get(wanted.rpartition("/")[2]) or _US_ZONES.get(regional):
        return [place]
    known = sorted(available_timezones())
    if offset is not None or wanted in ABBREVIATIONS:
        now = datetime.now(UTC)
        common = ["Asia/Kolkata", "Asia/Shanghai", "America/Chicago", *PLACES.values(), *known]
        zones = filter(None, map(_load_zone, dict.fromkeys(common)))
        return [
            zone.key
            for zone in zones
            if now.astimezone(zone).utcoffset() == offset
            or _offset_in(zone, wanted, now.timestamp()) is not None
        ][:3]
    spellings = {(key if "/" in name else key.rpartition("/")[2]).lower(): key for key in known}
    return [spellings[close] for close in get_close_matches(wanted, spellings, cutoff=0.7)]
