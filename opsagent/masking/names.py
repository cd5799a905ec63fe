"""Judges a name, such as a key, header, flag or column, and the value that stands under it."""

import re
from enum import IntEnum
from functools import lru_cache

from opsagent.masking.randomness import is_opaque


class Secrecy(IntEnum):
    """What a name says about its value."""

    NONE = 0
    MENTIONED = 1  # `token_for_ci`: a secret word, but not at the end
    POSSIBLE = 2  # `key`, `session`, `auth`: these hold ordinary values too
    SECRET = 3
    PASSWORD = 4  # a secret that may be an ordinary word


# Every name that is not `Secrecy.NONE` contains one of these or of `SHORT_STEMS`, in lower case.
STEMS = (
    *("pass", "pw", "psk", "secret", "token", "cred", "auth", "cookie", "key", "sess", "sid"),
    *("sig", "bearer", "jwt", "srf", "salt", "hmac", "otp", "licen", "_pat"),
    *("cvv", "cvc", "mnemonic", "密码", "口令", "密钥", "令牌"),
    *("psw", "phrase", "kennwort", "contraseña", "senha", "pepper", "seed", "verifier", "saml"),
    *("assertion", "community", "refresh", "_code", "-code"),
)
# These are part of too many other words, so they count only as a word of their own.
SHORT_STEMS = ("pin", "iv", "sk")

# Each pattern is matched against the end of a name's words, joined by spaces.
_PASSWORD = (
    r"pass ?(?:word|wd|phrase|code)s?|pwd|(?: |require|store|key|db"
    r"|pg|ssh|admin|user|root)pass|(?:\b|root|bind|db)pw|密码|口令"
    r"|passw|\bpswd?|(?:pass|kenn)wort|de passe|contrase a|\bsenha|mnemonic"
    r"|(?:seed|recovery|secret|backup) ?phrase"
)
_SECRET = (
    r"secrets?|token|credentials?|\bcreds?|authorization|cookies?|\bpass|\bpsk| pat|masterauth"
    r"|\bcv[vc]|\bpepper"
    r"|(?:api|access|private|secret|signing|account|master|licen[sc]e|client|encryption|decryption"
    r"|auth|app|application|subscription|shared|session|hmac|admin|functions?|unseal|recovery"
    r"|consumer|deploy|integration|jwt|aes|ssh|security) ?keys?"
    r"|(?:basic|redis|redis ?cli|http|proxy) auth|sess(?:ion)? ?id|密钥|令牌"
)
_POSSIBLE = (
    r"(?<!mon)(?<!hot)key|\b(?:keys|tokens|o?auth|authentication|sess|sid|sig|bearer|jwt|salt|hmac"
    r"|[th]?otp|licen[sc]e)|sessions?|signature|[cx]srf"
)
# These are ordinary words as well, so `community_id` and `seed db01` hold no secret.
_SOMETIMES = re.compile(
    r"(?:\b(?:seed|iv|sk|pin|verifier|assertion|community|signing|refresh)|saml ?response"
    r"|(?:access|activation|backup|invite|mfa|recovery|reset|security|verification) code)$"
)
_ONE_WORD = re.compile(r"[\w+/=%-]++")
_SHORT_CODE = re.compile(r"\b(?:pin|[th]?otp|(?:mfa|security|verification|otp) code)=\d{4,8}$")
_ENDINGS = [
    (secrecy, re.compile(f"(?:{pattern})$"))
    for secrecy, pattern in (
        (Secrecy.PASSWORD, _PASSWORD),
        (Secrecy.SECRET, _SECRET),
        (Secrecy.POSSIBLE, _POSSIBLE),
    )
]
_MENTION = re.compile(rf"(?:{_PASSWORD}|{_SECRET})\b")
# Words after which the name still means the secret itself, as in `secret_key_base`.
_SAME_THING = re.compile(
    r" (?:\d+|v|id|hash|digest|value|base|b|hex|data|raw|plain|plaintext|string|str|header"
    r"|code|pem|json|confirm|confirmation|old|new|prod|production|staging|dev|live)$"
)
# A name that ends in one of these describes a secret and does not hold it.
_ABOUT_A_SECRET = re.compile(
    r"\b(?:names?|type|file|path|dir|url|uri|endpoint|host|port|service|svc|server|pod|ref|arn|user"
    r"|owner|request|trace|span|version|commit|image|class|provider|policy|algorithm|total"
    r"|count|length|expiry|expires|at|ttl|time|timeout|seconds|error|exception|java|py|go|js|rb)$"
)
_HARMLESS = re.compile(
    r"\b(?:cache|partition|primary|foreign|sort|range|row|shard|object|s|bucket|idempotency|routing"
    r"|registry|dedup|group|lock|public|pub|host|issue|project|topology|label|tag|message|record|business"
    r"|correlation|parameter|unique|duplicate) ?keys?$"
    r"|\b(?:by|proxy|cgi|uwsgi|grpc|first|second|render) pass$"
)
_ID = re.compile(
    r"(?:\b(?:id|ids|uid|uuid|guid|ulid|req|request|trace|traceparent|span|commit|revision|version"
    r"|sha|md|digest|hash|checksum|integrity|etag|fingerprint|pod|container|host|hostname|image"
    r"|class)|(?:req|request|trace|span|correlation)id)(?: \d+)?$"
)
# A setting's long hexadecimal value is a key more often than not, unless the name says otherwise.
_SETTING = re.compile(r"[A-Z][A-Z0-9]*+(?>(?:_[A-Z0-9]++)+)|[Xx]-[\w-]++|(?i:.*routing[_-]?key)")
_NO_KEY = re.compile(
    r"id\b|trace|span|request|correlation|commit|sha\b|\bmd\b|hash|digest|sum\b|tag\b|\bre[fv]"
    r"|release|version|build|git|image|container|host|name|cache|idempotency|partition|public"
)
MIN_HEX_KEY_LENGTH = 32
_LONG_HEX = re.compile(rf"[0-9a-fA-F]{{{MIN_HEX_KEY_LENGTH},}}+")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\0-\xff]+")
_ENVIRONMENT_KEY = re.compile(r"[A-Z0-9]_KEY$")
_MAX_NAME_LENGTH = 80

# What stands in the place of a secret. `<*>` is the wildcard of a log template.
_NO_SECRET = re.compile(
    r"""
      (?i:yes|no|true|false|null|none|nil|undefined|n/a|\[?m(?:a(?:s(?:k(?:ed?)?)?)?)?…)
    | (?>(?:<\*>|[-*•…:.\ ])+)
    | \$[A-Z_]{2}[A-Z0-9_]*+ | \$\{\w++\}? | \$\(.* | \{\{[^{}]*+\}\} | \{
    | <(?i:set|your|[a-z_-]{0,20}?(?:pass|token|secret|key|redacted|nil|none|unset))[A-Za-z\ _-]*+>?
    | (?:~|\.{1,2})?/(?>(?:[a-z._][a-z0-9._-]*+/?)*)
    | (?:~|/(?:etc|run|var|opt|srv|usr|home|root|mnt|tmp|app|data|Users))(?>(?:/[\w.-]++)+)/?
    | [A-Z]:(?>(?:\\++[\w.-]++)+)
    | \? | \$\d\d? | %s  # the parameters of a SQL statement
    """,
    re.VERBOSE,
)
_SESSION_NUMBER = re.compile(r"(?i)sess(?:ion)?[ _.-]?id=\d{1,6}")  # a database's, like a pid
_LOCATION = re.compile(r"\w++://|[a-z][a-z_-]{2,}+/|/[a-z]{3,}+/")
_NAMESPACED = re.compile(r"[a-z][a-z_-]{2,}+:")


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name[-_MAX_NAME_LENGTH:])).lower()


@lru_cache(maxsize=4096)
def secrecy_of(name: str) -> Secrecy:
    """Judge a name by its last word, in any spelling: `DB_PASSWORD`, `apiKey`, `X-Auth-Token`."""
    words, found = _words(name), Secrecy.NONE
    while not _HARMLESS.search(words):
        found = next((level for level, ending in _ENDINGS if ending.search(words)), Secrecy.NONE)
        if found or not _SAME_THING.search(words):
            break
        words = words.rpartition(" ")[0]
    if found is Secrecy.POSSIBLE and _ENVIRONMENT_KEY.search(name):
        return Secrecy.SECRET
    if not found and _SOMETIMES.search(_words(name)):
        return Secrecy.MENTIONED
    if not found and _MENTION.search(words) and not _ABOUT_A_SECRET.search(words):
        return Secrecy.MENTIONED
    return found


@lru_cache(maxsize=4096)
def names_an_id(name: str) -> bool:
    """Whether the name says that its value is an id or a digest, however random that looks."""
    return _ID.search(_words(name)) is not None and not secrecy_of(name)


def is_hex_setting(name: str, value: str) -> bool:
    """Whether a variable or a custom header holds what can only be a key or a digest."""
    return bool(_LONG_HEX.fullmatch(value)) and _names_a_setting(name)


@lru_cache(maxsize=4096)
def _names_a_setting(name: str) -> bool:
    return bool(_SETTING.fullmatch(name[-_MAX_NAME_LENGTH:])) and not _NO_KEY.search(_words(name))


def is_placeholder(value: str) -> bool:
    """Whether the value only stands for a secret, as `$TOKEN`, `null` and a file's path do."""
    return not value or _NO_SECRET.fullmatch(value) is not None


def holds_secret(name: str, value: str, *, is_sure: bool = True) -> bool:
    """Whether `value` is a secret under `name`.

    Pass `is_sure=False` if the value may not belong to the name, as in `token expired`.
    """
    secrecy = secrecy_of(name)
    if is_hex_setting(name, value):
        return True
    if not secrecy or is_placeholder(value) or _SESSION_NUMBER.fullmatch(f"{name}={value}"):
        return False
    if is_sure and secrecy >= Secrecy.SECRET:
        return True
    if is_sure and value.isdigit() and _SHORT_CODE.search(f"{_words(name)}={value}"):
        return True
    if not _ONE_WORD.fullmatch(value) and _SOMETIMES.search(_words(name)):
        return False  # a host, a file or an expression
    is_cache_key = secrecy is Secrecy.POSSIBLE and name.lower().endswith(("key", "keys"))
    if _LOCATION.match(value) or (is_cache_key and _NAMESPACED.match(value)):
        return False
    return is_opaque(value, 6 if secrecy is Secrecy.PASSWORD else 8)
