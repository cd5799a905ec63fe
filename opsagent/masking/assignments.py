"""Finds the value that follows a secret name: in a key, header, flag, tag, label or pair."""

import re
import string
from collections.abc import Iterator

from opsagent.masking.looks import TextSpan
from opsagent.masking.names import SHORT_STEMS, STEMS, Secrecy, holds_secret, secrecy_of
from opsagent.masking.phrases import is_passphrase, phrase_end
from opsagent.masking.randomness import is_opaque
from opsagent.util.text import MASK

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_STEM = re.compile("|".join([*STEMS, *(rf"{s}(?<![a-z]{s})(?![a-z])" for s in SHORT_STEMS)]))
_REST_OF_NAME = re.compile(r"[A-Za-z0-9_.-]{0,60}+(?<![._-])(?: (?i:id|hash|value|code)\b)?")
_QUOTE = r"""(?:\\{0,16}+["'`])"""
_EMPHASIS = r"(?:\*{1,2}+(?![*>])|__|</(?:b|strong|code)>)"
_SEPARATOR = re.compile(
    rf"""
      (?>(?P<close>{_QUOTE})?)(?>(?:\]|%22|%5[Dd]|&quot;|{_EMPHASIS})?)
      (?>(?:\ \([\w\ ,-]{{1,30}}+\)(?>{_EMPHASIS}?)(?=:))?)(?P<gap>[ \t]{{0,40}}+)
      (?P<sign>=>|:=|->|→|=(?!=|~(?:{_QUOTE}|%22))|:(?!:)|：|%3[DdAa](?!~)|[是为][:：]?)
      (?>(?:{_EMPHASIS}(?=\s))?)[ \t]*+
    | (?P<comma>{_QUOTE},\s{{0,40}}+(?=b?{_QUOTE})|{_QUOTE}?\n[ ]{{0,40}}+-[ ]|,[ ])
    | (?P<tag>(?>(?:[ ][\w:]++=["'][^"'<>]{{0,200}}+["'])*)>(?:<!\[CDATA\[)?(?=[^<]{{1,2000}}+</))
    | (?P<call>\((?={_QUOTE}))
    | (?P<slash>/)
    | (?P<space>(?>(?:{_QUOTE}|{_EMPHASIS})?)[ \t]++
        (?>(?i:(?:is\ |was\ )?(?:[a-z]{{1,12}}ed\ )?for\ [^\s:=]{{1,60}}+(?:\ ?[:=]|\ is)\ ++
          | (?:for|of|on)(?:\ [^\s:=]{{1,40}}+){{1,4}}?\ is:?\ ++
          | (?:you\ )?[a-z]{{1,12}}ed\ (?=\()
          | (?:is|was|to|in(?=\ \()|[-–—]|[a-z]{{1,12}}ed(?=:)):?\ ++)?))
    | (?>{_EMPHASIS}?)(?=\n)
    """,
    re.VERBOSE,
)
_COLONS = (":", "：", "是", "为")

# A value is judged by its beginning, so that one that is kept is not read again and again.
_JUDGED_LENGTH = 200
_MAX_LIST_LENGTH = 50
_QUOTE_OR_END = re.compile(r"""\\++["'`]?|["'`\n]""")
# A quote may be wrapped in a type or in brackets, as in `['`, `b'`, `Some("` and `!!str "`.
_OPENING_QUOTE = re.compile(
    r"""(?>(?:string\(\d++\)\ |!!\w++\ |\(\*\w++\)|[A-Za-z]{1,20}+(?=\())?)(?>(?:[(\[]|<<)?)
        (?:[bu]|[NE](?='))?(?:"{2}(?="\w)|'{1,2}(?='\w))?(\\*+["'`])""",
    re.VERBOSE,
)
_OPENS_TUPLE = re.compile(rf"\(b?{_QUOTE}$")
_NEXT_IN_LIST = re.compile(rf"{_QUOTE}(?:,\s{{0,40}}+| / )({_QUOTE})")
_UNQUOTED_VALUE = re.compile(
    r"""(?>(?:
        <\*> | [^\s"'`,;&\\)\]}<，。；]
      | [,;&](?![\w.-]{1,40}+[=:])(?=[^\s"']) | ['<)\]}](?=\w) | \\++(?!["'nrt])
    )+)""",
    re.VERBOSE,
)
_OPENING_BRACKET = re.compile(r"[\[(]|!!\w++ ")
_TAG_CONTENT = re.compile(r"\s*+((?>(?:(?!\]\]>)[^<\n])*))")
_PATH_SEGMENT = re.compile(r"[\w=%~+-]{16,}+(?!\.\w)", re.ASCII)
_INDENTED_BLOCK = re.compile(r"[|>][+-]?\n([ ]++)([^\n]*+(?>(?:\n\1[^\n]*+)*))")
# A word that has a later line to itself, perhaps in a code block.
_WORD_BELOW = re.compile(
    r"\n\s{0,40}+(?>(?:```\w*+\n\s{0,40}+)?)`?([^\s`]{1,200}+)(?<!:)`?(?=\n|$)"
)
_AUTH_SCHEME = re.compile(
    r"(?i:bearer|basic|token|negotiate|ntlm|api-?key|key|bot|oauth|splunk|ssws|geniekey)"
    r"(?: ++|%20)(?![\w-]{1,40}+=[^=\s])"
)
_OTHER_SCHEME = re.compile(r"[A-Z][A-Za-z-]{1,20}+ ([^\s=]{1,200}+)=*+(?![^\s\"'])")
_HEADER_PAIRS = re.compile(
    r"""(?:[\w-]{1,30}+\ )?[\w.-]{1,100}+=(?:"[^"\s]*+"|[^\s;,"'\\\]]*+)
        (?>(?:[;,]\ ?[\w.-]++=(?:"[^"\s]*+"|[^\s;,"'\\\]]*+))*)""",
    re.VERBOSE,
)
_HEADER = re.compile(r"(?i:authorization|cookies?)$")
# What follows a quote that closes, as in the sentence `"bad token=" appeared` or a LogQL filter.
_AFTER_CLOSING_QUOTE = re.compile(r"[,.;)]?(?:\s|$)|\|[=~]|\[\d+[smh]\]")
_ERROR_WORD = re.compile(
    r"(?i:expired|invalid|missing|required|empty|incorrect|wrong|mismatch|not|too|must|failed"
    r"|unknown|denied|ok|cannot|error|connection|context|timeout|permission|unable)\.?"
    r"|[^\0-\xff]++"
)
_WORD = re.compile(r"[A-Z]?[a-z]{1,15}[.:]?|EOF|p\d\d|\d{1,5}(?:\.\d+)?(?:[.:%]|m?s)?")
_AFTER_WORD = re.compile(r"\b[a-z]{2,20} $")
_NEXT_FIELD = re.compile(r"[=:(\[][^=]")

# Name/value pairs, in which the secret name is itself the value of a field.
_ASSIGNS = rf"(?>{_QUOTE}?)[ ]?(?:=>|[:=]|>)[ ]?"
_NAME_FIELD = re.compile(rf"(?i:name|key|header|field){_ASSIGNS}{_QUOTE}?[\w/:]{{0,60}}$")
_PAIR_PART = re.compile(
    rf"""
      (?P<value>(?i:(?<![a-z/])(?:parameter)?(?:values?|string)){_ASSIGNS}
        (?>(?:\{{\s{{0,40}}+{_QUOTE}?stringValue{_ASSIGNS})?))
    | (?i:name|key)(?<!/name)(?<!/key){_ASSIGNS} | [{{}}] | /> | \n\s{{0,40}}+-[ ] | \n\n
    """,
    re.VERBOSE,
)
_ELEMENT_TEXT = re.compile(r"""["']>(?=[^<\s][^<]{0,2000}+</)""")
_MAX_PAIR_DISTANCE = 200


def assigned_values(text: str) -> Iterator[TextSpan]:
    """Find the values of secret names, as in `password=...` or `--token ...`."""
    # A search that ignores case is many times slower. Only `İ` grows longer in lower case.
    lowered = text.replace("İ", "i").lower()
    position = 0
    while stem := _STEM.search(lowered, position):
        rest = _REST_OF_NAME.match(text, stem.end())
        position = end = rest.end() if rest else stem.end()
        before = text[max(0, stem.start() - 60) : stem.start()]
        start = stem.start() - len(before) + len(before.rstrip(_NAME_CHARACTERS))
        if name := _secret_name(text, start, end):
            for span in _values_of(name, text, start, end):
                yield span
                position = max(position, span[1])


def _secret_name(text: str, start: int, end: int) -> str | None:
    """Return the name at this place if it speaks of a secret."""
    name = text[start:end]
    if name.lower() == "phrase" and text[start - 1 : start] == " ":  # `seed phrase`
        name = text[max(0, start - 20) : end].rsplit(" ", 2)[-2] + " phrase"
    if name.lower() == "key" and text[start - 1 : start] == " ":  # `API key`, `duplicate key`
        name = text[max(0, start - 20) : end].rsplit(" ", 2)[-2] + " key"
    return name if secrecy_of(name) else None


def _values_of(name: str, text: str, start: int, end: int) -> Iterator[TextSpan]:
    before = text[max(0, start - 80) : start]
    separator = _SEPARATOR.match(text, end)
    if separator and separator["sign"]:
        yield from _after_sign(name, separator, before)
        return
    if _NAME_FIELD.search(before) and (span := _paired_value(name, text, start, end)):
        yield span
    elif separator and secrecy_of(name) > Secrecy.MENTIONED:
        yield from _after_other_separator(name, separator, before)


def _after_sign(name: str, separator: re.Match[str], before: str) -> Iterator[TextSpan]:
    text, start, sign = separator.string, separator.end(), separator["sign"]
    is_colon = sign in _COLONS and not separator["close"]
    is_spaced = text[start - 1] in " \t"
    if sign == "=" and is_spaced and not separator["gap"]:
        return  # `token= next=1` has no value
    is_sure = sign not in ("->", "→")
    if sign in _COLONS and secrecy_of(name) < Secrecy.PASSWORD and before.endswith(("/", ":")):
        if not is_spaced:
            return  # an image or a recording rule: `shop/auth:3f9c2ab1`, `job:token:rate5m`
        is_sure = False  # `POST /oauth/token: refused`
    if block := _INDENTED_BLOCK.match(text, start):
        if holds_secret(
            name, block[2]
        ):  # line by line, so that a runbook's lines keep their numbers
            yield from (line.span() for line in re.compile(r"\S.*").finditer(text, *block.span(2)))
    elif text.startswith("\n", start):
        yield from _word_below(name, text, start)
    elif quote := _OPENING_QUOTE.match(text, start):
        yield from _quoted_values(name, quote, is_sure)
    else:
        yield from _unquoted_value(name, text, start, is_sure, before if is_colon else None)


def _after_other_separator(name: str, separator: re.Match[str], before: str) -> Iterator[TextSpan]:
    text, start, kind = separator.string, separator.end(), separator.lastgroup
    is_flag = name.startswith("-") and not name.startswith("--no-")
    if kind is None:
        yield from _word_below(name, text, start)
    elif kind == "tag":
        if before.endswith(("<", ":")):
            yield from _tag_content(name, text, start)
    elif name.endswith("auth") and not is_flag and kind != "call":
        return  # often a service, before its commit or a trace id
    elif kind == "slash":
        if ":" in before[-1:] and "arn:" in before:
            return  # the id of a key, as in `arn:aws:kms:...:key/1234abcd`
        segment = _PATH_SEGMENT.match(text, start)
        if segment and holds_secret(name, segment[0], is_sure=False):
            yield segment.span()
    elif quote := _OPENING_QUOTE.match(text, start):
        # SQL's `PASSWORD 'x'` and `setToken("x")`; but not `secret "db-login" not found`.
        is_password = separator[0].isspace() and secrecy_of(name) is Secrecy.PASSWORD
        is_setter = kind == "call" and name.rpartition(".")[2].startswith(("set", "with"))
        is_pair = kind == "comma" and _OPENS_TUPLE.search(before) and _ends_tuple(quote)
        is_flag = is_flag and not text.startswith("-", quote.end())
        yield from _quoted_values(name, quote, bool(is_flag or is_password or is_setter or is_pair))
    elif not text.startswith("-", start) and (is_flag or kind == "space"):
        # An environment variable's name is no word of a sentence, so a value follows it.
        is_set = before.endswith(("ENV ", "setenv ", "setx ")) or name.endswith("requirepass")
        yield from _unquoted_value(name, text, start, is_flag or is_set, None, may_be_next=True)


def _ends_tuple(quote: re.Match[str]) -> bool:
    end = _quoted(quote, quote.end() + _JUDGED_LENGTH)[1]
    return quote.string.startswith(f"{quote[1]})", end)


def _word_below(name: str, text: str, start: int) -> Iterator[TextSpan]:
    word = _WORD_BELOW.match(text, start)
    if word and holds_secret(name, word[1], is_sure=False):
        yield word.span(1)


def _tag_content(name: str, text: str, start: int) -> Iterator[TextSpan]:
    content = _TAG_CONTENT.match(text, start)
    if content and holds_secret(name, content[1]):
        yield content.span(1)


def _unquoted_value(
    name: str,
    text: str,
    start: int,
    is_sure: bool,
    prose: str | None,
    *,
    may_be_next: bool = False,
) -> Iterator[TextSpan]:
    """Find a bare value. `prose` is the text before the name, if this may be a sentence.

    With `may_be_next`, what stands here may be the next field instead, as in `bad token user=ann`.
    """
    if (opening := _OPENING_BRACKET.match(text, start)) and not text.startswith(MASK, start):
        start = opening.end()  # Go prints a header as `Authorization:[value]`
    is_header = not may_be_next and _HEADER.search(name)
    if scheme := _AUTH_SCHEME.match(text, start):
        start, prose = scheme.end(), None if is_header else prose
    elif is_header and (pairs := _HEADER_PAIRS.match(text, start)):
        yield pairs.span()
        return
    elif is_header and (other := _OTHER_SCHEME.match(text, start)):
        is_credential = other[1].startswith(MASK) or is_opaque(other[1], 8)
        start, prose = (other.start(1), None) if is_credential else (start, prose)
    value = _UNQUOTED_VALUE.match(text, start, start + _JUDGED_LENGTH)
    if value is None or (may_be_next and not is_sure and _NEXT_FIELD.search(value[0])):
        return
    secrecy = secrecy_of(name)
    has_words = secrecy is Secrecy.PASSWORD or name.lower().endswith("secret")  # people choose them
    end = phrase_end(name, text, *value.span()) if has_words else value.end()
    in_sentence = prose is not None and name.lower() == "password" and _AFTER_WORD.search(prose)
    if in_sentence and not is_passphrase(text[start:end]):
        end = value.end()  # `cannot set password: server closed the stream`
    is_sure = is_sure and (prose is None or not _is_prose(name, value, prose))
    if holds_secret(name, value[0], is_sure=is_sure):
        yield start, max(end, (_UNQUOTED_VALUE.match(text, start) or value).end())
    elif has_words and is_passphrase(text[start:end].rstrip(".")):
        # `token: upstream closed early` is prose, but nobody writes that after `client_secret:`.
        is_told = secrecy is Secrecy.PASSWORD and text.endswith((" is ", " is: "), 0, start)
        if is_told or (
            prose is not None and not name.isalpha() and name.lower().endswith("secret")
        ):
            yield start, end


def _is_prose(name: str, value: re.Match[str], before: str) -> bool:
    """Tell prose, such as `cannot refresh token: upstream is down`, from `token: abc`."""
    if _ERROR_WORD.fullmatch(value[0]):
        return True
    if secrecy_of(name) is Secrecy.PASSWORD or not _WORD.fullmatch(value[0]):
        return False
    text = value.string
    if text[value.start() - 1] == ":":
        return value[0].rstrip(".:").isdigit()  # a port
    after = text[value.end() : value.end() + 2]
    follows_word = before.endswith(" ") and before[-2:-1].isalpha() and name.isalpha()
    return follows_word or (after[:1] == " " and after[1:].isalpha())


def _quoted_values(name: str, quote: re.Match[str], is_sure: bool) -> Iterator[TextSpan]:
    """Find a quoted value, or those of a list or a login such as `('ann', 'x')`."""
    text, is_list = quote.string, quote[0].startswith(("[", "(", "`"))
    is_list = is_list or text.endswith("(", 0, quote.start())
    following: re.Match[str] | None = quote
    for _ in range(_MAX_LIST_LENGTH if is_list else 1):
        if not following or _AFTER_CLOSING_QUOTE.match(text, following.end()):
            return
        start, end = _quoted(following, following.end() + _JUDGED_LENGTH)
        # With spaces it may be a sentence, or the text between two quotations.
        is_possible = is_sure or " " not in _AUTH_SCHEME.sub("", text[start:end])
        if is_possible and holds_secret(name, text[start:end], is_sure=is_sure):
            start, end = _quoted(following, len(text))
            yield start, end
        following = _NEXT_IN_LIST.match(text, end)


def _quoted(quote: re.Match[str], limit: int) -> TextSpan:
    text, mark, start = quote.string, quote[1], quote.end()
    # Each level of escaping doubles the backslashes, so their number tells the closing quote.
    escapes = len(mark) - 1
    for closing in _QUOTE_OR_END.finditer(text, start, limit):
        if closing[0].endswith("\n"):
            return start, closing.end() - 1
        if closing[0][-1] == mark[-1] and (len(closing[0]) - 1) % (2 * escapes + 2) == escapes:
            return start, closing.end() - len(mark)
    return start, min(limit, len(text))  # the line was cut short


def _paired_value(name: str, text: str, start: int, end: int) -> TextSpan | None:
    """Find the `value` field of the record whose `name` field is here, after it or before it."""
    if element := _ELEMENT_TEXT.match(text, end):  # <property name="password">x</property>
        return next(_tag_content(name, text, element.end()), None)
    field = _PAIR_PART.search(text, end, end + _MAX_PAIR_DISTANCE)
    if not (field and field["value"]):
        # The last part before the name is its own field.
        earlier = list(_PAIR_PART.finditer(text, max(0, start - 2 * _MAX_PAIR_DISTANCE), start))
        field = earlier[-2] if len(earlier) > 1 else None
    if not (field and field["value"]):
        return None
    if field[0].endswith(">") and not field[0].endswith("=>"):
        spans = _tag_content(name, text, field.end())
    elif quote := _OPENING_QUOTE.match(text, field.end()):
        spans = _quoted_values(name, quote, is_sure=True)
    else:
        spans = _unquoted_value(name, text, field.end(), True, None)
    return next(spans, None)
