"""Runs the finders on a text, and replaces the spans that they find.

A JSON line is masked value by value, which keeps it valid whatever the finders match.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import lru_cache, partial
from typing import Any

from opsagent.errors import UsageError
from opsagent.masking import looks, structures
from opsagent.masking.assignments import assigned_values
from opsagent.masking.looks import Finder, TextSpan
from opsagent.masking.names import (
    MIN_HEX_KEY_LENGTH,
    SHORT_STEMS,
    STEMS,
    Secrecy,
    holds_secret,
    is_hex_setting,
    is_placeholder,
    names_an_id,
    secrecy_of,
)
from opsagent.util.text import MASK, printable

_MIN_SECRET_LENGTH = 4  # a shorter configured secret would match inside ordinary words

# Each finder, with its hints: substrings of which the text must hold one for the finder to run.
_FINDERS: tuple[tuple[Sequence[str], Finder], ...] = (
    (STEMS, assigned_values),
    (("@", "%40"), structures.logins_and_emails),
    (("hook",), structures.webhook_paths),
    (("code", "ticket", "sig", "appid"), structures.query_secrets),
    (("identified",), structures.sql_passwords),
    ((")=(", "values"), structures.sql_columns),
    (structures.PROGRAMS, structures.option_values),
    (("-p ",), structures.login_options),
    (("stdin", "chpasswd"), structures.piped_passwords),
    (("vault", "htpasswd", "rabbitmqctl", "auth"), structures.positional_secrets),
    (("encrypt", "decrypt"), structures.sql_keys),
    ((" / ",), structures.login_pairs),
    ((":0000:",), structures.pgpass_lines),
    (("/bot",), structures.bot_tokens),
    (("|",), structures.table_cells),
    (("bearer",), looks.bearer_tokens),
    (("basic",), looks.basic_tokens),
    (("eyj", "ya29."), looks.dotted_tokens),
    (("-----begin",), looks.private_keys),
    (("0" * 13, "0000 0000 0000 0000", "0000 000000 0000"), looks.cards),
)
# A hint of letters alone is looked for in each word. Words recur, so that is cached.
_WORD_HINTS = [
    (h.encode(), find) for hints, find in _FINDERS for h in hints if h.encode().isalpha()
]
_WORDS_ONLY = bytes(c if bytes([c]).isalpha() else ord(" ") for c in range(256))
# Hints are compared without case, with all digits alike, and with dashes as spaces.
_HINT_FOLDING = bytes.maketrans(b"123456789-", b"000000000 ").lower()
_OTHER_HINTS = [
    (hint.encode().translate(_HINT_FOLDING), find)
    for hints, find in _FINDERS
    for hint in hints
    if not hint.encode().isalpha()
]

# Masking one thing can uncover another. Real text needs only one round.
_MAX_ROUNDS = 8
_MAX_CACHED_LENGTH = 1000
_MAX_NAME_LENGTH = 48  # names and labels recur, and are mostly this short
_JSON_TOKEN = re.compile(
    r'("(?>(?:[^"\\]++|\\.)*)")(\s*+:)?|-?\d[\d.eE+-]*+|[][{}]|true|false|null'
)
_PAIR_OR_LIST = re.compile(r'alues?"|\[\s*+"')
_MASKED_JSON = json.dumps(MASK)
_MASK_PATTERN = re.compile(re.escape(MASK))

_NON_TEXT = frozenset({int, float, bool, type(None)})


def map_strings(value: Any, edit: Callable[[str], str], *, with_keys: bool = True) -> Any:
    """Apply `edit` to each string in nested data, such as a record's fields or parsed JSON.

    Pass `with_keys=False` where the keys are the field names of a schema, and not data.
    """
    if isinstance(value, str):
        return value if isinstance(value, Enum) else edit(value)
    inner = partial(map_strings, edit=edit, with_keys=with_keys)
    if isinstance(value, dict) and with_keys:
        return {inner(key): _edit_field(key, item, edit) for key, item in value.items()}
    if isinstance(value, dict):
        return {key: inner(item) for key, item in value.items()}
    if isinstance(value, tuple | list | set | frozenset):
        items = [item if type(item) in _NON_TEXT else inner(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else type(value)(items)
    return value


def _edit_field(key: object, value: Any, edit: Callable[[str], str]) -> Any:
    # The key may be the only sign that the value is a secret.
    if not (value and type(value) is str):
        return map_strings(value, edit)
    name = str(key)
    if edit(probe := f"{name}=value") != probe or holds_secret(name, value):
        return MASK
    edited = edit(value)
    # Or that it is an id, however random it looks.
    if edited != value and names_an_id(name) and any(looks.long_words(value)):
        return value if edit(pair := f"{name}={value}") == pair else edited
    return edited


class Masker:
    """Makes text printable and replaces its secrets by `MASK`. A second call changes nothing."""

    def __init__(self, patterns: Sequence[str] = (), secrets: Iterable[str] = ()) -> None:
        """Also mask the user's regular expressions (`patterns`) and the configured `secrets`."""
        known = {printable(secret) for secret in secrets}
        self._custom_patterns = [_compile_user_pattern(pattern) for pattern in patterns] + [
            re.compile(re.escape(secret)) for secret in known if len(secret) >= _MIN_SECRET_LENGTH
        ]
        # The keys of JSON lines recur, and so do most of their values.
        self._mask_short_scalar = lru_cache(maxsize=4096)(self._mask_any_scalar)
        self._mask_name = lru_cache(maxsize=16_384)(self._mask_fully)

    def __call__(self, text: str) -> str:
        return self._mask_name(text) if len(text) <= _MAX_NAME_LENGTH else self._mask_fully(text)

    def _mask_fully(self, text: str) -> str:
        for _ in range(_MAX_ROUNDS):
            masked = self._mask(text)
            if masked == text:
                break
            text = masked
        return text

    def _mask(self, text: str, is_id: bool = False) -> str:
        clean = printable(text)
        finders = _finders_for(clean)
        spans = self._find_custom(clean) if self._custom_patterns else []
        spans += looks.long_words(clean, is_id)
        # JSON escapes and terminal escapes can both hide a secret from the hints.
        if not finders and not spans and clean == text and "\\" not in text:
            return text
        for candidate in dict.fromkeys((text, clean)):
            if _is_json(candidate):
                return printable(self._mask_across_values(self._mask_values(candidate)))
        found = (span for find in finders for span in find(clean))
        spans += (
            (start, end)
            for start, end in found
            if not is_placeholder(clean[start:end].strip("\"'"))
        )
        return _mask_spans(clean, spans)

    def _find_custom(self, text: str) -> list[TextSpan]:
        matches = (match for pattern in self._custom_patterns for match in pattern.finditer(text))
        return [match.span() for match in matches if match[0]]

    def _mask_values(self, text: str) -> str:
        """Mask valid JSON one value at a time."""
        # For each open object or array: whether all that it holds is secret, and an array's key.
        levels, key = [(False, "")], ""

        def replace(token: re.Match[str]) -> str:
            nonlocal key
            raw, (within_secret, array_key) = token[0], levels[-1]
            if token[2]:
                masked = self._mask_scalar(token[1])
                key = _decode_json_scalar(masked)
                return masked + token[2]
            name, key = key or array_key, ""
            secrecy = secrecy_of(name)
            if raw in "[{":
                levels.append((within_secret or secrecy >= Secrecy.SECRET, name * (raw == "[")))
            elif raw in "]}":
                levels.pop()
            elif raw not in ("true", "false", "null", '""'):
                if within_secret or (secrecy and _is_secret_scalar(name, raw)):
                    return _MASKED_JSON
                if len(raw) > MIN_HEX_KEY_LENGTH and is_hex_setting(name, raw[1:-1]):
                    return _MASKED_JSON
                return self._mask_scalar(raw, names_an_id(name))
            return raw

        return _JSON_TOKEN.sub(replace, text)

    def _mask_scalar(self, raw: str, is_id: bool = False) -> str:
        is_short = len(raw) <= _MAX_CACHED_LENGTH
        return (self._mask_short_scalar if is_short else self._mask_any_scalar)(raw, is_id)

    def _mask_any_scalar(self, raw: str, is_id: bool) -> str:
        value = _decode_json_scalar(raw)
        masked = self._mask(value, is_id)
        return raw if masked == value else json.dumps(masked, ensure_ascii=False)

    def _mask_across_values(self, text: str) -> str:
        """Mask each JSON value that other tokens give away.

        Those are a pattern such as `"ssn":"\\d+"`, the name of a name/value pair, or a flag.
        """
        spans = self._find_custom(text)
        if _PAIR_OR_LIST.search(text):
            found = [*assigned_values(text), *structures.option_values(text)]
            spans += [(start, end) for start, end in found if _is_whole_value(text, start, end)]
        if not spans:
            return text
        matched = bytearray(len(text))
        for start, end in spans:
            matched[start:end] = b"\1" * (end - start)
        for mask in _MASK_PATTERN.finditer(text):
            matched[mask.start() : mask.end()] = bytes(len(MASK))

        def replace(token: re.Match[str]) -> str:
            margin = 1 if token[1] else 0  # the quotes
            is_value = not token[2] and token[0] not in "[]{}"
            is_touched = any(matched[token.start() + margin : token.end() - margin])
            return _MASKED_JSON if is_value and is_touched else token[0]

        return _JSON_TOKEN.sub(replace, text)


def _compile_user_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"The masking pattern '{printable(pattern)}' is not a regular expression: {error}.",
            "Correct it or remove it.",
        ) from error


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_secret_scalar(name: str, raw: str) -> bool:
    value = _decode_json_scalar(raw)
    is_sentence = secrecy_of(name) < Secrecy.SECRET and value.count(" ") > 1
    return not is_sentence and holds_secret(name, value)


def _is_whole_value(text: str, start: int, end: int) -> bool:
    """Whether a span of JSON is all of a string, or all of an option such as `-pSECRET`."""
    return text.endswith(('"', '"-p'), 0, start) and text.startswith('"', end)


def _decode_json_scalar(raw: str) -> str:
    if not raw.startswith('"'):
        return raw
    return str(json.loads(raw)) if "\\" in raw else raw[1:-1]


def _mask_spans(text: str, spans: list[TextSpan]) -> str:
    """Replace the spans by `MASK`, merging any that touch each other or an existing mask."""
    if not spans:
        return text
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans + [mask.span() for mask in _MASK_PATTERN.finditer(text)]):
        if start == end:
            continue
        if start > done or not pieces:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _finders_for(text: str) -> set[Finder]:
    # Lines that differ only in their numbers have the same hints.
    folded = text.encode().translate(_HINT_FOLDING)
    return (_hinted_in if len(folded) <= _MAX_CACHED_LENGTH else _hinted_in.__wrapped__)(folded)


@lru_cache(maxsize=4096)
def _hinted_in(folded: bytes) -> set[Finder]:
    # One byte is found far faster than several.
    finders = {find for hint, find in _OTHER_HINTS if hint[0] in folded and folded.find(hint) >= 0}
    return finders.union(*filter(None, map(_hinted_by, folded.translate(_WORDS_ONLY).split())))


@lru_cache(maxsize=16384)
def _hinted_by(word: bytes) -> tuple[Finder, ...]:
    if word.decode() in SHORT_STEMS:
        return (assigned_values,)
    return tuple(find for hint, find in _WORD_HINTS if word.find(hint) >= 0) if word[1:] else ()
