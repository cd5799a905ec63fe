"""Matches what people call a service to the names that the sources have."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher

NOUNS = {
    "订单": ["order"],
    "支付": ["payment", "pay"],
    "库存": ["inventory", "stock"],
    "用户": ["user"],
    "账户": ["account"],
    "购物车": ["cart"],
    "结账": ["checkout"],
    "结算": ["checkout", "settlement"],
    "网关": ["gateway", "api-gateway"],
    "前端": ["frontend"],
    "搜索": ["search"],
    "商品": ["product"],
    "通知": ["notification"],
    "邮件": ["email", "mail"],
    "认证": ["auth"],
    "物流": ["shipping", "logistics"],
    "推荐": ["recommendation"],
}

_WORD = re.compile(r"[a-z0-9]+|[^\W\x00-\x7f]")  # each Chinese character is a word
_SUFFIX = re.compile(r"(?<=.)(services?|svc|服务)$")
_PLURAL = re.compile(r"(?<=...)(?<!s)s$")
_IDIOMS = re.compile(
    r"\b(in|out of) order\b(?![-_ ]?(service|svc))"
    r"|用户(?=反[馈映]|投诉|说|报告|抱怨)|(?<=哪些|多少)用户",
    re.IGNORECASE,
)
_SPELT_AS_A_SERVICE = re.compile(
    r"(?<![\w-])[a-z][\w-]{0,80}[-_](?:service|svc)(?![\w-])", re.A | re.I
)
_MAX_NAME_WORDS = 12

# Han, kana and hangul: scripts in which spaces do not mark where a word ends.
_CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0002ffff"
_RUNS = re.compile(f"([{_CJK}]+)|([^\\W_{_CJK}]+)")
_ACCENTS = re.compile("[\u0300-\u036f]")


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _loose(spelling: str) -> str:
    return _PLURAL.sub("", re.sub(r"(?<=..)ies$", "y", _SUFFIX.sub("", spelling)))


class ServiceNames:
    def __init__(
        self,
        known: Collection[str],
        aliases: Mapping[str, str],
        plain: Mapping[str, str] | None = None,
    ) -> None:
        """`plain` gives `checkout` for `shop/checkout`, so that one word finds all namesakes."""
        self.known, self._aliases, self._plain = sorted({*known}), aliases, plain or {}
        self._exact: defaultdict[str, list[str]] = defaultdict(list)
        self._loose: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.known:
            self._add(name, [name])
            self._add(self._plain.get(name, name), [name])
        for alias, services in [(alias, self.resolve(to)) for alias, to in aliases.items()]:
            self._add(alias, services)

    def _add(self, name: str, services: list[str]) -> None:
        if spelling := "".join(_words(name)):
            self._exact[spelling] += services
            self._loose[_loose(spelling)] += services

    def _lookup(self, words: list[str]) -> list[str]:
        spelling = "".join(words)
        found = self._exact.get(spelling) or self._loose.get(_loose(spelling))
        translated = (self._lookup(_words(name)) for name in NOUNS.get(_loose(spelling), ()))
        return list(dict.fromkeys(found or next(filter(None, translated), [])))

    def resolve(self, name: str) -> list[str]:
        """Forgives case, separators, a plural and a -service suffix; the closest spelling wins."""
        exact = [one for one in self.known if name in (one, self._plain.get(one))]
        return exact or self._lookup(_words(name))

    def including(self, services: Collection[str]) -> "ServiceNames":
        return ServiceNames({*self.known, *services}, self._aliases, self._plain)

    def named_in(self, question: str, *, plurals: bool = True) -> list[str]:
        """Without `plurals`, "users", "orders" and 订单 are plain words."""
        words = _words(_IDIOMS.sub(" ", question))
        found: list[str] = []
        start = 0
        while start < len(words):
            # The longest phrase wins: "order history" is not "order".
            for stop in range(min(len(words), start + _MAX_NAME_WORDS), start, -1):
                spelling = "".join(words[start:stop])
                everyday = _PLURAL.search(spelling) or spelling in NOUNS
                plain_word = not plurals and everyday and spelling not in self._exact
                if not plain_word and (services := self._lookup(words[start:stop])):
                    spelt = [n for n in services if self._plain.get(n, n) in question] or services
                    found += self._placed(spelt, words[:start] + words[stop:])
                    start = stop - 1
                    break
            start += 1
        return list(dict.fromkeys(found))

    def _placed(self, namesakes: list[str], words: list[str]) -> list[str]:
        """Of `shop/checkout` and `staging/checkout`, "checkout in staging" is the second."""
        said = f" {' '.join(words)} "

        def is_meant(name: str) -> bool:
            places = name.removesuffix(self._plain.get(name, name)).split("/")
            return any(f" {' '.join(_words(place))} " in said for place in places if _words(place))

        return list(filter(is_meant, namesakes)) or namesakes

    def unknown_in(self, question: str) -> list[str]:
        """What is plainly meant as a service's name, and is none."""
        names = dict.fromkeys(_SPELT_AS_A_SERVICE.findall(question))
        return [name for name in names if not self.resolve(name)]

    def nearest(self, name: str, most: int = 3) -> list[str]:
        wanted = _loose("".join(_words(name)))

        def likeness(service: str) -> float:
            spelling = _loose("".join(_words(service)))
            return SequenceMatcher(None, wanted, spelling).ratio() + (wanted in spelling)

        return sorted(self.known, key=likeness, reverse=True)[:most]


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
