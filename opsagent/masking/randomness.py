"""Tells random characters from words, class names and other text that a person chose."""

import re
from functools import lru_cache

# For each letter, those that commonly follow it in English and in code. These are two fifths of
# all pairs, and make up over 95% of those in Python's standard library.
_FOLLOWERS = (
    "a:bcdfgiklmnprstuvwxy b:aeijlorsuy c:acehiklmoprstuy d:abdegilorsu e:abcdefgilmnopqrstvwxy "
    "f:aefilorstuy g:aeghilnorsu h:aeiortu i:abcdefgklmnoprstvxz j:aeosu k:aeisu l:adefilostuy "
    "m:abeilmopsuy n:acdefgiklnopstuv o:abcdfgiklmnoprstuvwx p:acehiloprstuy q:lu "
    "r:acdefgiklmnoprstuvy s:acehiklopqstuy t:acdefhilmoprstuy u:abcdefilmnprst v:aeio w:aehinor "
    "x:ceipt y:nmpst z:eo"
)
_COMMON_PAIRS = {entry[0] + second for entry in _FOLLOWERS.split() for second in entry[2:]}
# How much each kind of pair speaks for random text. Class names stay at or below 0 on average.
_COMMON, _RARE = -1.4, 2.2  # before a small letter
_COMMON_CAPITALS, _RARE_CAPITALS = 1.0, 2.0
_NEW_WORD = 2.0  # a capital after a small letter
_DIGIT = 1.5  # a digit beside a letter

_RUN = re.compile(r"[A-Za-z0-9]++")
# The end of a pod's name. Kubernetes leaves out vowels, so that no word can form.
_POD = re.compile(r"[a-z][a-z0-9-]*-[bcdfghj-np-tv-xz24-9]{5}")
_NUMBER = re.compile(r"0x[0-9A-Fa-f]{1,16}|\d{1,11}|\d++[a-zA-Z]{1,3}")
_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_SYMBOL_IN_WORD = re.compile(r"[A-Za-z0-9][!#$%^&*+][A-Za-z0-9]")
_MAX_JUDGED = 200


@lru_cache(maxsize=8192)
def _weight(first: str, second: str) -> float:
    if not (first + second).isascii() or not (first + second).isalnum():
        return 0.0
    if first.isdigit() or second.isdigit():
        return _DIGIT if first.isdigit() != second.isdigit() else 0.0
    is_common = (first + second).lower() in _COMMON_PAIRS
    if second.islower():
        return _COMMON if is_common else _RARE
    if first.islower():
        return _NEW_WORD
    return _COMMON_CAPITALS if is_common else _RARE_CAPITALS


def randomness(text: str) -> float:
    """Return the mean weight of the text's pairs: about -1 for words, and 1 for random text."""
    text = (text.lower() if text.isupper() else text)[:_MAX_JUDGED]
    return sum(map(_weight, text, text[1:])) / max(1, len(text) - 1)


def is_opaque(value: str, min_length: int) -> bool:
    """Whether a value that stands where a secret might is more than words and small numbers."""
    value = value[:_MAX_JUDGED]
    if len(value) < min_length or _POD.fullmatch(value):
        return False
    if _UUID.search(value) or _SYMBOL_IN_WORD.search(value):
        return True
    runs = [run for run in _RUN.findall(value) if not _NUMBER.fullmatch(run)]
    if any(_is_opaque_run(run) for run in runs if len(run) >= min_length):
        return True
    # Base64 may be cut into short runs by its own signs.
    letters = "".join(runs)
    is_mixed = not (letters.islower() or letters.isupper())
    return is_mixed and len(letters) >= min_length and randomness(letters) > 0.6


def _is_opaque_run(run: str) -> bool:
    if not run.isalpha():
        return True
    return randomness(run) > (-0.3 if len(run) >= 16 else 0.1)
