"""Text as the terms that a full-text index holds and is asked for."""

import re
import unicodedata

# Han, kana and hangul: scripts in which spaces do not mark where a word ends.
_CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0002ffff"
_RUNS = re.compile(f"([{_CJK}]+)|([^\\W_{_CJK}]+)")
_ACCENTS = re.compile("[\u0300-\u036f]")


def search_terms(text: str) -> list[str]:
    """Folded words, and CJK as overlapping pairs of characters, in order and with repeats.

    A term is letters and digits only, so between double quotes it is never FTS5 syntax.
    """
    terms = []
    for characters, word in _RUNS.findall(fold(text)):
        if word or len(characters) == 1:
            terms.append(word or characters)
        else:
            terms += [characters[at : at + 2] for at in range(len(characters) - 1)]
    return terms


def fold(text: str) -> str:
    """Without case, accents and full-width forms."""
    if text.isascii():
        return text.lower()
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", plain)
