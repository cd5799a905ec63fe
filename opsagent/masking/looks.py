"""Finds secrets and personal data by their look, wherever they stand."""

import base64
import re
import string
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from itertools import groupby, pairwise

from opsagent.masking.names import MIN_HEX_KEY_LENGTH, is_hex_setting, names_an_id
from opsagent.masking.randomness import randomness

TextSpan = tuple[int, int]
Finder = Callable[[str], Iterable[TextSpan]]

_MIN_RANDOM_LENGTH = 20
# Capitals or small letters alone give less to judge by, and many short ids are written so.
_MIN_ONE_CASE_LENGTH = 24
_MIN_RANDOMNESS, _MIN_ONE_CASE_RANDOMNESS = 0.05, -0.15
_MIN_UNBROKEN_LENGTH = 10
_MIN_DISTINCT_CHARACTERS = 8
_MAX_FALLS_IN_ALPHABET = 2  # from small letters to capitals, and on to digits

_WORD_BYTES = (string.ascii_letters + string.digits + "_+/-").encode()
_WORD_FOLDING = bytes.maketrans(_WORD_BYTES, b"a" * len(_WORD_BYTES))
_LONG_WORD = b"a" * _MIN_RANDOM_LENGTH
_WORD = re.compile(r"""(?>(?:(?<=%)[0-9A-F]{2})?)([A-Za-z0-9_+/-]++(?:==?+(?![\w"']))?)""")
_UNBROKEN = re.compile(rf"[A-Za-z0-9]{{{_MIN_UNBROKEN_LENGTH}}}")
_HEX_OR_UUID = re.compile(r"[0-9a-f-]++")
_PART = re.compile(r"[A-Za-z0-9]++=*+")
_HEX = re.compile(r"(?:0x)?(?:[0-9a-f]{4,}+|[0-9A-F]{4,}+)")
_SHORT_WORD = re.compile(r"[a-z]{1,3}|v\d")
_ULID = re.compile(r"0[0-9A-HJKMNP-TV-Z]{25}", re.IGNORECASE)
_REST_OF_HOST = re.compile(r"[a-z0-9-]{0,63}+\.[a-z]")
_SWARM_SLOT = re.compile(r"\.\d{1,4}\.$")
# Read backwards from a word: what separates it from a name, and that name.
_NAME_BEFORE = re.compile(r"""[\\"' =:>\[(#_-]{1,8}+([\w-]++)""", re.ASCII)
_NAME_ASSIGNED = re.compile(r"""[\\"' \[]{0,4}+[=:][\\"' ]{0,4}+([\w-]++)""", re.ASCII)

# Keys that are too short or too regular to look random, but say who issued them.
_ISSUED_KEY = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        A[KS]IA[A-Z0-9]{16}\b
      | (?:gh[pousr]_|github_pat_|glpat-|AIza|[sr]k_(?:live|test)_|whsec_|xox[a-z]-|xapp-)
        [\w-]{10,}+
        # A long unbroken run tells a key from a service such as `sk-payments-gateway-eu-1`.
      | (?<![_-])(?:sk-|key-|shp[a-z]{2}_|do[opr]_v1_|dapi|glsa_|npm_|hf_|SK(?=[0-9a-f]{32}))
        (?=[\w-]{0,40}?[A-Za-z0-9]{16})[\w-]{20,}+
    )""",
    re.VERBOSE | re.ASCII,
)
# No card number begins with 1 or 20, which rules out Unix times and dates.
_CARD_ISSUER = re.compile(
    r"(?:4\d|5[1-5]|2[2-7]|35|6\d)\d{14}|4\d{12}|3[47]\d{13}|3[068]\d{12}|62\d{15,17}"
)


def finder(pattern: str, check: Callable[[str], bool] = bool) -> Finder:
    """Make a finder of the pattern's last group, or of the whole match if it has no group."""
    lazily = cache(lambda: re.compile(pattern, re.ASCII))  # most runs need few of the finders

    def find(text: str) -> Iterator[TextSpan]:
        compiled = lazily()
        for match in compiled.finditer(text):
            if check(match[compiled.groups]):
                yield match.span(compiled.groups)

    return find


def long_words(text: str, is_id: bool = False) -> Iterator[TextSpan]:
    """Find the keys of known issuers, and long random words that nothing marks as ids.

    With `is_id`, the text is the value of a field whose name says that it is one.
    """
    # Every line comes here, and searching bytes is many times faster than a regular expression.
    folded, position = text.encode("ascii", "replace").translate(_WORD_FOLDING), 0
    while (position := folded.find(_LONG_WORD, position)) >= 0:
        match = _WORD.match(text, position)
        assert match
        word, (offset, position) = match[1], match.span(1)
        if len(word) >= MIN_HEX_KEY_LENGTH and _is_hex_key(text, offset, word):
            yield offset, position
        if _HEX_OR_UUID.fullmatch(word):  # a trace id, commit, digest or UUID
            continue
        issued, random = _judge_word(word) if len(word) < 200 else _judge_word.__wrapped__(word)
        yield from ((offset + start, offset + end) for start, end in issued)
        for start, end in random:
            if not (is_id and " " not in text) and not _is_id(text, offset + start, offset + end):
                yield offset + start, offset + end


@lru_cache(maxsize=4096)
def _judge_word(word: str) -> tuple[list[TextSpan], list[TextSpan]]:
    """Return the issued keys and the random stretches in a word, which may be a whole path."""
    issued = [key.span() for key in _ISSUED_KEY.finditer(word)]
    return issued, list(_random_stretches(word)) if _UNBROKEN.search(word) else []


def _random_stretches(word: str) -> Iterator[TextSpan]:
    # The signs of base64 also separate the parts of a path or a name, so each part is judged.
    for is_plain, group in groupby(_PART.finditer(word), lambda part: _is_plain(part[0])):
        parts = [] if is_plain else [part for part in group if not _SHORT_WORD.fullmatch(part[0])]
        if not parts:
            continue
        start, end = parts[0].start(), parts[-1].end()
        stretch = word[start:end]
        if stretch.islower() or stretch.isupper():
            yield from (part.span() for part in parts if _is_random_in_one_case(part[0]))
        elif (
            len(stretch) >= _MIN_RANDOM_LENGTH
            and _UNBROKEN.search(stretch)
            and randomness(stretch) > _MIN_RANDOMNESS
        ):
            yield start, end


def _is_plain(part: str) -> bool:
    """Whether a part is a word, a number or hexadecimal, and so ends a random stretch."""
    if len(part) < 4:
        return False
    if _HEX.fullmatch(part) or (len(part) >= _MIN_RANDOM_LENGTH and _is_regular(part)):
        return True
    word = part[:-1] if part[-1].isdigit() else part  # `oauth2`
    return randomness(word) < (-0.8 if len(word) < 8 else -0.3)


def _is_regular(part: str) -> bool:
    """Whether a part is filler, or an alphabet such as a query's regular expression may hold."""
    falls = sum(first > second for first, second in pairwise(part))
    return len(set(part)) < _MIN_DISTINCT_CHARACTERS or falls <= _MAX_FALLS_IN_ALPHABET


def _is_random_in_one_case(part: str) -> bool:
    is_long = len(part) >= _MIN_ONE_CASE_LENGTH
    return is_long and not _ULID.fullmatch(part) and randomness(part) > _MIN_ONE_CASE_RANDOMNESS


def _is_hex_key(text: str, start: int, word: str) -> bool:
    name = _NAME_ASSIGNED.match(text[max(0, start - 60) : start][::-1])
    return name is not None and is_hex_setting(name[1][::-1], word)


def _is_id(text: str, start: int, end: int) -> bool:
    """Whether the text around a random word shows it to be an id, a digest or a host."""
    before = text[max(0, start - 60) : start]
    if text[start:end].islower() and (_REST_OF_HOST.match(text, end) or _SWARM_SLOT.search(before)):
        return True
    name = _NAME_BEFORE.match(before[::-1])
    return name is not None and names_an_id(name[1][::-1])


def _is_basic_auth(text: str) -> bool:
    try:
        login = base64.b64decode(text.rstrip("=") + "==").decode()
    except ValueError:
        return False
    return ":" in login and login.isprintable()


def _is_no_word(text: str) -> bool:
    return not (text.replace("-", "").isalpha() and text[1:].islower())


def _is_card(text: str) -> bool:
    digits = text.replace(" ", "").replace("-", "")
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    is_luhn = (doubled + sum(map(int, digits[::-2]))) % 10 == 0
    return is_luhn and _CARD_ISSUER.fullmatch(digits) is not None


basic_tokens = finder(r"\b(?i:basic) ++([A-Za-z0-9+/]{4,}+=*+)", _is_basic_auth)
bearer_tokens = finder(
    r"\b(?i:bearer) ++([\w~+/-]{4,}+(?>(?:\.[\w~+/-]++)*)=*+)(?!\w)", _is_no_word
)
# A JWT, or one of Google's access tokens.
dotted_tokens = finder(r"(?<![\w-])(?:eyJ[\w-]{5,}+(?>(?:\.[\w-]++){1,4})|ya29\.[\w.-]{30,}+)")
private_keys = finder(r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]{1,40}-----|\Z)")
cards = finder(
    r"(?<!\w)(?<!\w[.-])(?:\d{13,19}+|\d{4}[ -]\d{6}[ -]\d{4,5}+|\d{4}(?:[ -]\d{4}){3})"
    r"(?!\w|[.-]\w)",
    _is_card,
)
emails = finder(
    r"(?<![\w.+-])(?<!\bssh )(?!git@)[\w.+-]++(?:@|%40)"
    r"(?>(?:[A-Za-z0-9-]++\.(?=[A-Za-z0-9]))+)[A-Za-z]{2,}+"
    r"(?<!\.service)(?<!\.cluster\.local)(?<!\.png)(?![\w-]|::)"
)
