"""Finds PromQL or LogQL that the user typed, and the words around it."""

import re
from typing import NamedTuple

from opsagent.sources.matchers import STRING_LITERAL
from opsagent.sources.protocols import Language
from opsagent.timeparse.parse import without_times

# Words that ask to run what follows. After any others, a query is only being talked about.
_REQUEST = re.compile(
    r"(?:(?:please|can|could|you|run|execute|eval(?:uate)?|query|show|give|get|graph|plot|try|me|and"
    r"|what(?:'s| is| was| about)|the|this|value|of|raw|now|(?P<language>promql|logql))(?=[\s:,`])"
    r"|请|帮我|执行|运行|查询|查|跑|一下|[\s:：,])*",
    re.IGNORECASE,
)
_FUNCTIONS = (
    r"sum|avg|min|max|count|group|stddev|stdvar|topk|bottomk|quantile|count_values|i?rate|increase"
    r"|i?delta|deriv|changes|resets|absent|abs|ceil|floor|round|scalar|vector|time|timestamp"
    r"|predict_linear|bytes_rate|sort\w*|clamp\w*|label_\w+|histogram_\w+|\w+_over_time"
)
_OPENING = re.compile(
    rf"""[-(\s]*(?:[\d.]+\s*[-+*/][(\s]*)*(?:
        (?:{_FUNCTIONS})(?:\(|\s*(?:by|without)\s*\(|\s+\((?=[\w:(]*[_{{\[(]))
      | [\w:]*\s?\{{\s*(?:[\w.]+\s*(?:[=!]~|!?=)|"|\}})
      | [\w:]+\[\d+[smhdwy]
      | (?:up|[a-z]\w*[_:][\w:]+)
        \s*(?:[=!]=|[<>]=?|[*/]|\s[-+]\s)\s*(?:-?[\d.(]|\w+[_(]|on\b|bool\b)
    )""",
    re.VERBOSE | re.ASCII,
)
_FENCED = re.compile(r"```(?:(?:promql|logql)\b)?(.+?)```|`(.+)`", re.DOTALL | re.IGNORECASE)
# After its last bracket or string, a query can go on only with one of these.
_CONTINUATION = re.compile(
    r"\s*(?:$|[-+*/%^<>=!|@,\[(#]|(?:by|without|offset|and|or|unless|up)\b|\w+[_:]\w)"
)
_CLOSING_WORDS = re.compile(
    r"(?i)(?:\s+(?:at|for|over|during|in|the|right|please|me|us|now|then|incident)\b|[\s?？。]|是多少|现在|当时)*$"
)
_STREAM_SELECTOR = re.compile(r"(?<![\w:\s])\s*\{(?!\s*\"\"\s*[,}])(?![^}]*__name__)")
_PLAIN_WORD = re.compile(r"(?<![\w:.])(?!(?:up|and|or|unless|offset|bool)\b)[^\W\d_]+(?![\w:])")
_MAX_LENGTH = 4000


class RawQuery(NamedTuple):
    language: Language
    text: str
    time_words: str  # what the message says after the query, such as "at 22:10"


def raw_query_in(message: str) -> RawQuery | None:
    """Return the query if the message is a request to run one, however malformed it is."""
    request = _REQUEST.match(message := message.strip()[:_MAX_LENGTH])
    assert request
    named, rest = request["language"], message[request.end() :]
    if fenced := _FENCED.match(rest):
        text, after = (fenced[1] or fenced[2]).strip(), rest[fenced.end() :]
        if not _CLOSING_WORDS.fullmatch(without_times(after)):
            return None
    else:
        text, after = _split_off_time(rest)
    # "promql is hard" names a language too, but "promql: up" and "promql up" give a query.
    is_named = named and (fenced or ":" in request[0] or len(text.split()) == 1)
    if not text or not (is_named or _looks_like_a_query(text)):
        return None
    is_logql = named.lower() == "logql" if named else _STREAM_SELECTOR.search(_blank(text))
    return RawQuery(Language.LOGQL if is_logql else Language.PROMQL, text, after.strip())


def _looks_like_a_query(text: str) -> bool:
    has_brackets = re.search(r"[(\[{]", text)
    is_prose = not has_brackets and _PLAIN_WORD.search(text)  # "error_rate > 5 since the deploy"
    return bool(_OPENING.match(text) and _CONTINUATION.match(_tail(text)) and not is_prose)


def _split_off_time(text: str) -> tuple[str, str]:
    tail = _tail(text) or text * (not re.search(r"[)\]}\"`]", text))
    # The time is the longest ending that holds nothing else. "offset 5m" belongs to the query.
    for start in (m.start() for m in re.finditer(r"\s|[^\x00-\x7f]|\?", tail)):
        ending, before = tail[start:], tail[:start].rstrip()
        is_operand = re.search(r"(?:[-+*/%^<>=@]|\boffset)$", before)
        if not is_operand and _CLOSING_WORDS.fullmatch(without_times(ending)):
            return text[: len(text) - len(ending)].strip(), ending
    return text.strip(), ""


def _tail(text: str) -> str:
    """Return what follows the last bracket or string, or "" if there is none."""
    ends = [match.end() for match in re.finditer(r'[)\]}]|""', _blank(text, keep_length=True))]
    return text[ends[-1] :] if ends else ""


def _blank(text: str, keep_length: bool = False) -> str:
    """Empty each string, so that its text is not taken for syntax."""
    return STRING_LITERAL.sub(lambda m: '""'.rjust(len(m[0]) * keep_length), text)
