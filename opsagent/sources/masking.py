"""Hides credentials and personal data in text as it enters the program.

Every finder yields the spans to hide, and one function replaces them. A JSON line is masked value
by value, which keeps it valid whatever the finders match.
"""

import json
import re
from collections.abc import Iterable, Sequence

from opsagent.errors import UsageError
from opsagent.sources.secret_finders import JSON_KEY, MIN_SECRET_LENGTH, TextSpan, finders_for
from opsagent.util.text import MASK, printable

# Masking one thing can uncover another. Real text settles in one round.
_MAX_ROUNDS = 8

_JSON_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*+:)?|-?\d[\d.eE+-]*+|[][{}]|true|false|null')
_MASKED_JSON = json.dumps(MASK)
_MASK_PATTERN = re.compile(re.escape(MASK))


def _hide(text: str, spans: list[TextSpan]) -> str:
    """Replaces the spans. They merge with masks that they touch, so none is masked twice."""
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


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class Masker:
    """Makes text printable and replaces its secrets by `MASK`. A second call changes nothing."""

    def __init__(self, patterns: Sequence[str] = (), secrets: Iterable[str] = ()) -> None:
        """`patterns` are the user's own expressions; `secrets` are credentials known to us."""
        known = {printable(secret) for secret in secrets}
        self._own = [_compile(pattern) for pattern in patterns] + [
            re.compile(re.escape(secret)) for secret in known if len(secret) >= MIN_SECRET_LENGTH
        ]

    def __call__(self, text: str) -> str:
        for _ in range(_MAX_ROUNDS):
            masked = self._mask(text)
            if masked == text:
                break
            text = masked
        return text

    def _mask(self, text: str) -> str:
        clean = printable(text)
        finders = finders_for(clean)
        own = self._find_own(clean) if self._own else []
        # JSON's escapes can hide a secret as well as a terminal's.
        if not finders and not own and clean == text and "\\" not in text:
            return text
        for candidate in dict.fromkeys((text, clean)):
            if _is_json(candidate):
                return printable(self._mask_across_values(self._mask_values(candidate)))
        return _hide(clean, own + [span for find in finders for span in find(clean)])

    def _find_own(self, text: str) -> list[TextSpan]:
        return [match.span() for own in self._own for match in own.finditer(text) if match[0]]

    def _mask_values(self, text: str) -> str:
        # For each open object or array: whether all that it holds is secret.
        within_secret = [False]
        after_secret_key = False

        def replace(token: re.Match[str]) -> str:
            nonlocal after_secret_key
            raw = token[0]
            is_secret, after_secret_key = after_secret_key or within_secret[-1], False
            if raw in "[{":
                within_secret.append(is_secret)
            elif raw in "]}":
                within_secret.pop()
            elif token[2]:
                key = self._mask_scalar(token[1])
                after_secret_key = JSON_KEY.search(_decoded(key)) is not None
                return key + token[2]
            elif raw not in ("true", "false", "null", '""'):
                return _MASKED_JSON if is_secret else self._mask_scalar(raw)
            return raw

        return _JSON_TOKEN.sub(replace, text)

    def _mask_scalar(self, raw: str) -> str:
        value = _decoded(raw)
        masked = self._mask(value)
        return raw if masked == value else json.dumps(masked, ensure_ascii=False)

    def _mask_across_values(self, text: str) -> str:
        """A user's pattern such as `"ssn":"\\d+"` matches no single value: hide all it touches."""
        spans = self._find_own(text)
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


def _decoded(raw: str) -> str:
    if not raw.startswith('"'):
        return raw
    return str(json.loads(raw)) if "\\" in raw else raw[1:-1]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"The masking pattern '{printable(pattern)}' is not a regular expression: {error}.",
            "Correct it or remove it.",
        ) from error
