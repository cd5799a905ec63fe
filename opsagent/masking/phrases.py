"""Tells a passphrase of several words from the sentence that goes on after a password."""

import re

from opsagent.util.text import MASK

_SENTENCE_WORD = re.compile(
    r"(?i:an?|the|is|are|was|were|has|have|does|did|will|can|could|must|should|and|or|but|then|if"
    r"|for|from|to|in|on|at|of|by|with|as|via|when|while|after|before|because|not|no|too|it|its"
    r"|this|that|your|see|ask|same|password|login|database)"
)
# These go on with the message, or name its next field.
_OUTCOME = re.compile(
    r"(?i:fail\w*|error|rejected|refused|denied|expired|invalid|returned|accepted|retrying"
    r"|connection|timeout|timed|unauthorized|missing|required"
    r"|pid|host|port|user|username|version|id|status)"
)
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{1,14}")
# A word that is followed by `=` or `:` is the name of the next field.
_NEXT_WORD = re.compile(r"""\\?[ ]([^\W_][\w!?@#$%*+'-]*+)(?<!')(?![=:/(]|\.\w|[ ]=)""")
_ARGUMENTS = re.compile(r" (?:--?[a-zA-Z]|\.?/|\w+\.\w)")
_FLAG = re.compile(r"(?<!\S)--?[a-zA-Z]")
_MAX_LOOK_BACK = 200
_MAX_WORDS = 24  # the longest recovery phrase
_MIN_WORDS_ALONE = 3


def phrase_end(name: str, text: str, start: int, end: int) -> int:
    """Return where an unquoted secret ends, given the span of its first word."""
    is_phrase = name.lower().endswith(("phrase", "mnemonic"))
    if is_phrase and text.startswith(MASK, start):  # a stored report may hide only its first word
        end = start + len(MASK)
    if not (is_phrase or _PLAIN_WORD.fullmatch(text[start:end].rstrip("\\"))):
        return end
    words: list[re.Match[str]] = []
    position = end
    while len(words) < _MAX_WORDS and (word := _NEXT_WORD.match(text, position)):
        if _OUTCOME.fullmatch(word[1]):
            break
        words.append(word)
        position = word.end()
    if not words or "\\" in text[end - 1 : end + 1]:  # the shell's way to keep a space
        escaped = [word.end() for word in words if "\\" in text[word.start() - 1 : word.start(1)]]
        return max(escaped, default=end)
    is_sentence = _SENTENCE_WORD.fullmatch(words[0][1]) and not (
        is_phrase and _PLAIN_WORD.fullmatch(text, start, end)
    )
    # On a command line, a space ends the value.
    line = text[max(0, start - _MAX_LOOK_BACK) : start].rpartition("\n")[2]
    is_command = _FLAG.search(line) or (
        name.isupper() and len(words) < _MIN_WORDS_ALONE and _ARGUMENTS.match(text, position)
    )
    is_number = all(word[1].isdigit() for word in words)
    return end if is_sentence or is_number or (is_command and not is_phrase) else position


def is_passphrase(value: str) -> bool:
    """Whether words that may also be a remark, as in `the password is ...`, form no sentence."""
    words = re.split("[ -]", value)
    return (
        len(words) >= _MIN_WORDS_ALONE
        and all(word.isalnum() and word.isascii() for word in words)
        and not (words[0].endswith(("ed", "ing", "ly")) or words[1].endswith("ed"))
        and not any(_SENTENCE_WORD.fullmatch(word) or _OUTCOME.fullmatch(word) for word in words)
    )
