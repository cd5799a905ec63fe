"""Hides credentials and personal data in text as it enters the program.

Text enters from sources (`sources/masked.py`), plugins (`agents/plugin_guard.py`), a model
(`llm/session.py`), runbooks, skills, recordings and the user. Errors and gaps quote such text,
so they are masked where they are collected: in `Context`, in the report's builder, and where a
command or the server shows an error. Other code need not mask.

Each finder yields the spans to hide, and `_mask_spans` replaces them. A JSON line is masked value
by value, which keeps it valid whatever the finders match.
"""

import base64
import json
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from functools import cache, partial
from typing import Any

from opsagent.errors import UsageError
from opsagent.util.text import MASK, printable

_MIN_SECRET_LENGTH = 4

# Patterns for values whose key says that they are secret.
_PASSWORD = "pass(?:word|wd|phrase)|pwd|(?<=_)pass|密码|口令"
_SECRET_KEY = (
    rf"(?:(?P<password>{_PASSWORD})|secrets?|token|credentials?|(?P<header>authorization|cookies?)"
    r"|(?:api|access|private|secret|signing|account)[ _.-]?key|密钥|令牌)"
    r"(?:[_.-]?(?:id|hash|value|base|confirm(?:ation)?|\d))?"
)
_KEY_HINTS = (
    *("pass", "pwd", "secret", "token", "credential", "authorization", "cookie", "key"),
    *("密", "令"),
)
_KEY_START = re.compile(
    "pass|pwd|secret|token|credential|authorization|cookie"
    "|api|access|private|signing|account|密|口|令"
)
_KEY_FLAGS = re.IGNORECASE | re.ASCII
_SECRET_JSON_KEY = re.compile(rf"{_SECRET_KEY}$", _KEY_FLAGS)
_ASSIGNMENT = re.compile(
    rf"""{_SECRET_KEY}(?:
        (?P<close>\\*+["'])?\]?[ ]?(?P<sign>=>|=(?!=|~["`])|:(?!:)|：|%3D|[是为][:：]?)[ \t]*+
      | (?P<flag>[ ]++)(?!-)
      | (?P<tag>>)(?=[^<]{{1,200}}+</)
    )""",
    _KEY_FLAGS | re.VERBOSE,
)
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.:/-"
_QUOTE_OR_END = re.compile(r"""\\++["'`]?|["'`\n]""")
_OPENING_QUOTE = re.compile(r"""\[?[bu]?(\\*+["'`])""")
_UNQUOTED_VALUE = re.compile(
    r"""(?:
        [^\s"'`,;&\\)\]}<，。；]
      | [,;&](?![\w.-]{1,40}+[=:])(?=[^\s"']) | ['<)\]}](?=\w) | \\++(?!["'nrt])
    )++""",
    re.VERBOSE,
)
_AUTH_SCHEME = re.compile(r"(?i:bearer|basic|token|negotiate|ntlm|apikey) ++")
_HEADER_PAIRS = re.compile(
    r"""(?:Digest\ |AWS4-\S++\ )?[\w.-]++=(?:"[^"\s]*+"|[^\s;,"'\\\]]*+)
        (?:[;,]\ ?[\w.-]++=(?:"[^"\s]*+"|[^\s;,"'\\\]]*+))*+""",
    re.VERBOSE,
)
# What follows the closing quote of a LogQL filter such as `|= "token="`.
_REST_OF_QUERY = re.compile(r" ?(?:$|\|[=~ ]|![=~] |\[\d+[smh]|or [\"`])")
_HARMLESS_VALUES = frozenset(("yes", "no", "true", "false", "null", "none", "nil", "undefined"))
_ERROR_WORD = re.compile(
    r"(?i:expired|invalid|missing|required|empty|incorrect|wrong|mismatch|not|too|must|failed"
    r"|unknown|denied|ok|cannot|error|connection|context|timeout|permission)\.?"
    r"|[\u3400-\u9fff]++"
)
_WORD = re.compile(r"[A-Z]?[a-z]{1,15}[.:]?|EOF|\d{1,5}[.:]?")

# Patterns for secrets that are recognised by their format.
# No card number begins with 1 or 20, which rules out Unix times and dates.
_CARD_ISSUER = re.compile(
    r"(?:4\d|5[1-5]|2[2-7]|35|6\d)\d{14}|4\d{12}|3[47]\d{13}|3[068]\d{12}|62\d{15,17}"
)
_WORD_START = r"(?<![\w-])"
_SHELL_ARGUMENT = r"""(?:\\*+"[^"\n]++"?|'[^'\n]++'?|[^\s"']++)"""
# Skips to a later option of the same command, which may continue after a backslash.
_SHELL_OPTIONS = r"(?:\\\n|(?! \| | && ).){0,2000}?[ \t]"
_SIGNATURE = r"""([^\s&"'\\,;<>)]++)"""

# A hint is a substring that the text must hold before a finder is run on it.
# Hints are compared without case, with all digits alike, and with dashes as spaces.
_HINT_FOLDING = bytes.maketrans(
    (string.ascii_uppercase + "123456789-").encode(),
    (string.ascii_lowercase + "000000000 ").encode(),
)
_RARE_BYTES = b"@%_jzqxwkhb="

# Masking one thing can uncover another. Real text needs only one round.
_MAX_ROUNDS = 8
_JSON_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*+:)?|-?\d[\d.eE+-]*+|[][{}]|true|false|null')
_MASKED_JSON = json.dumps(MASK)
_MASK_PATTERN = re.compile(re.escape(MASK))

_TextSpan = tuple[int, int]
_Finder = Callable[[str], Iterable[_TextSpan]]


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
    if value and type(value) is str and edit(probe := f"{key}=value") != probe:
        return MASK
    return map_strings(value, edit)


class Masker:
    """Makes text printable and replaces its secrets by `MASK`. A second call changes nothing."""

    def __init__(self, patterns: Sequence[str] = (), secrets: Iterable[str] = ()) -> None:
        """Also mask the user's regular expressions (`patterns`) and the configured `secrets`."""
        known = {printable(secret) for secret in secrets}
        self._custom_patterns = [_compile_user_pattern(pattern) for pattern in patterns] + [
            re.compile(re.escape(secret)) for secret in known if len(secret) >= _MIN_SECRET_LENGTH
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
        finders = _finders_for(clean)
        custom_spans = self._find_custom(clean) if self._custom_patterns else []
        # JSON escapes and terminal escapes can both hide a secret from the hints.
        if not finders and not custom_spans and clean == text and "\\" not in text:
            return text
        for candidate in dict.fromkeys((text, clean)):
            if _is_json(candidate):
                return printable(self._mask_across_values(self._mask_values(candidate)))
        return _mask_spans(clean, custom_spans + [span for find in finders for span in find(clean)])

    def _find_custom(self, text: str) -> list[_TextSpan]:
        matches = (match for pattern in self._custom_patterns for match in pattern.finditer(text))
        return [match.span() for match in matches if match[0]]

    def _mask_values(self, text: str) -> str:
        """Mask valid JSON one value at a time."""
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
                after_secret_key = _SECRET_JSON_KEY.search(_decode_json_scalar(key)) is not None
                return key + token[2]
            elif raw not in ("true", "false", "null", '""'):
                return _MASKED_JSON if is_secret else self._mask_scalar(raw)
            return raw

        return _JSON_TOKEN.sub(replace, text)

    def _mask_scalar(self, raw: str) -> str:
        value = _decode_json_scalar(raw)
        masked = self._mask(value)
        return raw if masked == value else json.dumps(masked, ensure_ascii=False)

    def _mask_across_values(self, text: str) -> str:
        """Mask each JSON value touched by a pattern that spans tokens, such as `"ssn":"\\d+"`."""
        spans = self._find_custom(text)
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


def _decode_json_scalar(raw: str) -> str:
    if not raw.startswith('"'):
        return raw
    return str(json.loads(raw)) if "\\" in raw else raw[1:-1]


def _mask_spans(text: str, spans: list[_TextSpan]) -> str:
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


def _finders_for(text: str) -> set[_Finder]:
    folded = text.encode().translate(_HINT_FOLDING)
    return {
        find
        for rarest, hints in _hints_by_rarest_byte()
        if rarest in folded
        for hint, find in hints
        if folded.find(hint) >= 0
    }


@cache
def _hints_by_rarest_byte() -> list[tuple[int, list[tuple[bytes, _Finder]]]]:
    """Group the hints by their rarest byte, since one byte is found far faster than a word."""
    groups = defaultdict(list)
    for hints, find in _FINDERS:
        for hint in hints:
            folded = hint.encode().translate(_HINT_FOLDING)
            rarest = next((byte for byte in _RARE_BYTES if byte in folded), folded[0])
            groups[rarest].append((folded, find))
    return list(groups.items())


def _keyed_values(text: str) -> Iterator[_TextSpan]:
    """Find the values of secret keys, as in `password=...` or `--token ...`."""
    # A search that ignores case is many times slower. Only `İ` grows longer in lower case.
    lowered = text.replace("İ", "i").lower()
    position = 0
    while candidate := _KEY_START.search(lowered, position):
        position = candidate.end()
        key = _ASSIGNMENT.match(text, candidate.start())
        if key and (span := _value_after(key, text)):
            yield span
            position = span[1]


def _value_after(key: re.Match[str], text: str) -> _TextSpan | None:
    before = text[max(0, key.start() - 40) : key.start()]
    prefix = before[len(before.rstrip(_NAME_CHARACTERS)) :]
    if key["flag"] and not prefix.startswith("-"):
        return None
    is_colon = key["sign"] in (":", "：", "是", "为")
    if is_colon and not key["password"] and ("/" in prefix or ":" in prefix):
        return None  # a path or a recording rule: `POST /oauth/token: refused`
    start = key.end()
    if quote := _OPENING_QUOTE.match(text, start):
        return _quoted_value(text, quote)
    if text.startswith("[", start) and not text.startswith(MASK, start):
        start += 1  # Go prints a header as `Authorization:[value]`
    if key["sign"] == "=" and text[start - 1] == " " and text[key.start("sign") - 1] != " ":
        return None  # `token= next=1` has no value
    if scheme := _AUTH_SCHEME.match(text, start):
        start, is_colon = scheme.end(), is_colon and not key["header"]
    elif key["header"] and (pairs := _HEADER_PAIRS.match(text, start)):
        return pairs.span()
    value = _UNQUOTED_VALUE.match(text, start)
    if value is None or value[0].lower() in _HARMLESS_VALUES or value[0] == "{":
        return None
    is_prose = is_colon and not key["close"] and _is_prose(key, value, before)
    return None if is_prose else value.span()


def _is_prose(key: re.Match[str], value: re.Match[str], before: str) -> bool:
    """Tell prose, such as `cannot refresh token: upstream is down`, from `token: abc`."""
    if _ERROR_WORD.fullmatch(value[0]):
        return True
    if key["password"] or not _WORD.fullmatch(value[0]):
        return False
    after = value.string[value.end() : value.end() + 2]
    follows_word = before.endswith(" ") and before[-2:-1].isalpha()
    is_port = value[0].isdigit() and key[0].endswith(":")
    return follows_word or is_port or (after[:1] == " " and after[1:].isalpha())


def _quoted_value(text: str, quote: re.Match[str]) -> _TextSpan | None:
    mark, start = quote[1], quote.end()
    if _REST_OF_QUERY.match(text, start):
        return None
    # Each level of escaping doubles the backslashes, so their number tells the closing quote.
    escapes = len(mark) - 1
    for closing in _QUOTE_OR_END.finditer(text, start):
        if closing[0].endswith("\n"):
            return start, closing.end() - 1
        if closing[0][-1] == mark[-1] and (len(closing[0]) - 1) % (2 * escapes + 2) == escapes:
            return start, closing.end() - len(mark)
    return start, len(text)  # the line was cut short


def _finder(pattern: str, check: Callable[[str], bool] = bool) -> _Finder:
    """Make a finder of the pattern's last group, or of the whole match if it has no group."""
    compiled = re.compile(pattern, re.ASCII)

    def find(text: str) -> Iterator[_TextSpan]:
        for match in compiled.finditer(text):
            if check(match[compiled.groups]):
                yield match.span(compiled.groups)

    return find


def _looks_random(text: str) -> bool:
    is_word = text.replace("-", "").isalpha() and text[1:].islower()
    return len(text) >= _MIN_SECRET_LENGTH and not is_word


def _is_basic_auth(text: str) -> bool:
    try:
        login = base64.b64decode(text.rstrip("=") + "==").decode()
    except ValueError:
        return False
    return ":" in login and login.isprintable()


def _is_card(text: str) -> bool:
    digits = text.replace(" ", "").replace("-", "")
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    is_luhn = (doubled + sum(map(int, digits[::-2]))) % 10 == 0
    return is_luhn and _CARD_ISSUER.fullmatch(digits) is not None


_cards = _finder(
    r"(?<!\w)(?<!\w[.-])(?:\d{13,19}+|\d{4}[ -]\d{6}[ -]\d{4,5}+|\d{4}(?:[ -]\d{4}){3})"
    r"(?!\w|[.-]\w)",
    _is_card,
)


# A password may hold `@` or `/`; but `host:8080/a@b` is a port and a path.
_URL_LOGINS = (
    _finder(r"""://([^\s/:"'?#]*+:(?!\d++[/?,])[^\s"@]{0,200}+(?:@[^\s"@/?,]*+(?=@))*+)@"""),
    _finder(r"""://([^\s/:"'?#@,]++)@(?=[\w.-]++(?![:@][^\s/]{0,200}@))"""),  # a token alone
    _finder(r"(?<![\w.-])[\w.-]++:(\S{1,200})@tcp\("),  # Go's MySQL driver
)


_emails = _finder(
    r"(?<![\w.+-])[\w.+-]++(?:@|%40)(?:[A-Za-z0-9-]++\.(?=[A-Za-z0-9]))++[A-Za-z]{2,}+"
    r"(?<!\.service)(?<!\.cluster\.local)(?<!\.png)(?![\w-]|::)"
)


def _logins_and_emails(text: str) -> list[_TextSpan]:
    """Find URL credentials and emails. `password@host` is no email, so the host is kept."""
    logins = [span for find in _URL_LOGINS for span in find(text)]
    hosts = {end for _, end in logins}
    return logins + [span for span in _emails(text) if text.find("@", *span) not in hosts]


_curl_passwords = _finder(
    rf"\bcurl\b{_SHELL_OPTIONS}(?:-[A-Za-z]{{0,8}}u *+|--(?:proxy-)?user[ =]++)"
    rf"""(\\*+["'])?[^\s:"']*+:((?(1)[^"'\n]++|{_SHELL_ARGUMENT}))"""
)


_mysql_passwords = _finder(
    rf"\b(?:mysql|mariadb)(?:-?dump|-?admin)?\b{_SHELL_OPTIONS}-p({_SHELL_ARGUMENT})"
)


# Each finder, with its hints.
_FINDERS: tuple[tuple[tuple[str, ...], _Finder], ...] = (
    (_KEY_HINTS, _keyed_values),
    (("0" * 13, "0000 0000 0000 0000", "0000 000000 0000"), _cards),
    (
        ("bearer",),
        _finder(r"\b(?i:bearer) ++([\w~+/-]{2,}+(?:\.[\w~+/-]++)*+=*+)(?!\w)", _looks_random),
    ),
    (("basic ",), _finder(r"\b(?i:basic) ++([A-Za-z0-9+/]{4,}+=*+)", _is_basic_auth)),
    (("eyj",), _finder(rf"{_WORD_START}eyJ[\w-]{{5,}}+(?:\.[\w-]++){{1,4}}+")),
    (("akia", "asia"), _finder(r"\bA[KS]IA[A-Z0-9]{16}\b")),
    (
        ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "_pat_", "glpat-"),
        _finder(r"\b(?:gh[pousr]_|github_pat_|glpat-)[\w-]{20,}+"),
    ),
    (("xox", "xapp-"), _finder(r"\b(?:xox[a-z]|xapp)-[\w-]{10,}+")),
    (("hooks.slack",), _finder(r"hooks\.slack\.com/[a-z]++/([\w/-]++)")),
    # A long unbroken run tells a key from a service such as `sk-payments-gateway-eu-1`.
    (("sk-",), _finder(rf"{_WORD_START}sk-(?=[\w-]{{0,40}}?[A-Za-z0-9]{{16}})[\w-]{{20,}}+")),
    (("k_live_", "k_test_", "whsec_"), _finder(r"\b(?:[sr]k_(?:live|test)|whsec)_\w{10,}+")),
    (("aiza", "ya29."), _finder(r"\b(?:AIza|ya29\.)[\w-]{30,}+")),
    (
        ("-----begin",),
        _finder(r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]{1,40}-----|\Z)"),
    ),
    (("curl",), _curl_passwords),
    (("mysql", "mariadb"), _mysql_passwords),
    (("sig=",), _finder(rf"(?:[?&]|&amp;|\\u0026)(?i:sig)={_SIGNATURE}")),
    (("signature=",), _finder(rf"(?i:signature)={_SIGNATURE}", _looks_random)),
    (("@", "%40"), _logins_and_emails),
)
