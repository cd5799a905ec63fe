"""Replaces what is variable by its look alone: numbers, ids, addresses and times."""

import re
from functools import lru_cache

from opsagent.util.text import MASK

WILDCARD = "<*>"
_VARIABLE = re.compile(
    r"""
    (?<![A-Za-z0-9])
    (?:
        [0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}
      | (?<=-)(?=[a-z]*+\d)[a-z0-9]{8,10}-[a-z0-9]{5}\b          # the end of a pod's name
      | (?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b(?<![a-z]{4})      # IPv6, a MAC address
      | \d\d/[A-Z][a-z]{2}/\d{4}
      # After a word or a number, `-` is a hyphen and not a sign.
      | (?:(?<![\])>.-])[-+])?\d++(?:[.,]\d++)*+(?:[µμ]s|%|[A-Za-z0-9]*+)
      | (?P<word>[A-Za-z]++\d[A-Za-z0-9]*+)
      | [a-f]{8,}+\b
    )
    """,
    re.VERBOSE | re.ASCII,
)
# Names with a digit in them: s3, utf8mb4, OAuth2Client, sha256.
_READABLE = re.compile(
    r"(?![0-9a-f]{4,}$)(?:[a-z]+\d(?:[a-z]+\d?)?|[A-Z]+\d)"
    r"|[A-Z]*+[a-z]*+(?:[A-Z][a-z]{2,}+)*+\d(?:[A-Z][a-z]{2,}+)++"
    r"|(?i:sha|base|u?int|float|utf|aes|x|win|ipv|oauth)(?:[246]|16|32|64|86|128|256|509|512)"
    r"|p(?:50|75|90|95|99|999)|i18n"
)
_HOST_AND_PORT = re.compile(r"[a-z]{2,}+\d{1,3}+:\d{2,5}+(?![\w:])")  # pg01:5432
_WILDCARD_RUN = re.compile(r"<\*>(?:(?:[-:.,/+_ ]|, )?<\*>)++")
_DATE_WORDS = re.compile(
    r"\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? (?:<\*> )?)?"
    r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) (?=<\*>)"
)
_FAILURE_CODE = re.compile(r"[45](?<![\w.,/-].)\d\d(?![\w%/-]|[.,:]\d| ?(?:ms|bytes)\b)", re.ASCII)
_BEFORE_STATUS = re.compile(
    r"""(?:
        (?i:status|code|\bhttp|response|responded(?:\ with)?|状态码)["']?\ ?[=:：]?\ ?["'\[(]?
      | HTTP/[\d.]+"?\ | ^"[^"]*"\ | \b(?:GET|POST|PUT|PATCH|DELETE|HEAD)\ \S+\ (?:->\ |-\ )?
    )$""",
    re.VERBOSE,
)
_AFTER_STATUS = re.compile(
    r"[ :]{1,2}\(?(?i:bad |unauth|forbidden|not found|conflict|too many|internal|service una"
    r"|gateway|server error|client error|from )|$"
)
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_RETURNED = re.compile(r"(?:returned|got|answered|received|with) $")


def without_variables(message: str) -> str:
    """Replace numbers, ids, addresses and times with wildcards, keeping 4xx and 5xx statuses."""
    pieces = []
    start = 0
    for code in _FAILURE_CODE.finditer(message):
        if _is_status(message, code):
            pieces += [_replace_variables(message[start : code.start()]), code[0]]
            start = code.end()
    pieces.append(_replace_variables(message[start:]))
    return _tidy("".join(pieces))


def _is_status(message: str, code: re.Match[str]) -> bool:
    before = message[max(0, code.start() - 200) : code.start()]
    if _announces_status(before.translate(_DIGITS_TO_ZERO)):
        return True
    after = _AFTER_STATUS.match(message, code.end())
    if after is None:
        return False
    has_reason = after[0].strip() not in ("", "from")
    return has_reason or _RETURNED.search(before) is not None


@lru_cache(maxsize=2048)
def _announces_status(before: str) -> bool:
    # With its digits zeroed, the text before a status recurs.
    return _BEFORE_STATUS.search(before) is not None


def _replace_variables(text: str) -> str:
    # Most words recur, so replacing word by word lets the cache do the work.
    return " ".join(map(_replace_in_word, text.split(" ")))


@lru_cache(maxsize=8192)
def _replace_in_word(word: str) -> str:
    if word.isascii() and word.isdigit():
        return WILDCARD
    return _VARIABLE.sub(_wildcard, word.replace(MASK, WILDCARD))


def _wildcard(match: re.Match[str]) -> str:
    is_name = match.lastgroup and (
        _READABLE.fullmatch(match[0]) or _HOST_AND_PORT.match(match.string, match.start())
    )
    return match[0] if is_name else WILDCARD


@lru_cache(maxsize=2048)
def _tidy(text: str) -> str:
    """Collapse whitespace, and use one wildcard for a whole date, address or list of numbers."""
    return _WILDCARD_RUN.sub(WILDCARD, _DATE_WORDS.sub("", " ".join(text.split())))
