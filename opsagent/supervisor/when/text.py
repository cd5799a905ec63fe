"""Folds text into one spelling, so that patterns need not allow for the others."""

import re

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# One character for one, so that positions hold.
_SPELLING = _FULL_WIDTH | str.maketrans(
    "–—−‐‑〜’。∶點時鐘個週號後過現這從來兩間幾剛禮鍾",
    "-----~'.:点时钟个周号后过现这从来两间几刚礼钟",
)
_LOWER_CASE = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}


def is_chinese(char: str) -> bool:
    return "\u3007" <= char <= "\u9fff"


class Folded:
    """`text` is lower case and half width, with single spaces, and none beside Chinese."""

    def __init__(self, original: str) -> None:
        self.original = original
        spelled = original.translate(_SPELLING)
        pieces: list[str] = []
        self._origins: list[int] = []
        for word in re.finditer(r"\S+", spelled):
            if pieces and not is_chinese(pieces[-1][-1]) and not is_chinese(word[0][0]):
                pieces.append(" ")
                self._origins.append(word.start() - 1)
            pieces.append(word[0])
            self._origins.extend(range(*word.span()))
        self.cased = "".join(pieces)
        self.text = self.cased.translate(_LOWER_CASE)

    def origin(self, start: int, end: int) -> slice:
        return slice(self._origins[start], self._origins[end - 1] + 1)

    def before(self, position: int) -> str:
        """The last few words. Bounded, so that work stays linear in the length of the text."""
        return self.text[max(0, position - 60) : position]

    def after(self, position: int) -> str:
        return self.text[position : position + 40]
