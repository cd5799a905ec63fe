"""Matches what people call a service to its name in the sources, and splits text for search."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher

from opsagent.domain.products import is_exporter, with_usual_product_name, without_exporter

# Everyday Chinese nouns for services with English names. Each counts only if that service exists.
_CHINESE_NOUNS = {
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
_IDIOMS = re.compile(r"\b(in|out of) order\b(?![-_ ]?(service|svc))", re.IGNORECASE)
# A word for people means people if they do something, or if it says which or how many of them.
_PERSONS = (
    "user",
    "customer",
    "client",
    "member",
    "merchant",
    "seller",
    "driver",
    "player",
    "用户",
)
_PERSON = f"(?:{'|'.join(_PERSONS)})"
_PEOPLE = (
    rf"(?ia)(?<![\w/=-])(?:{_PERSON}(?:s (?!(?:is|was|has|and|or|service|svc|api|db|pods?|p\d+|slow"
    r"|down|latency|errors?|cpu|memory|logs?|healthy|ok)\b)(?=[a-z])"
    r"| (?=(?:say|said|report|complain|see|saw|told|can|get|got)))"
    r"|(?:an?|one|some|all|many|most|few|several|our|any|which|new|\d+|affect\w*|impact\w*|hitting"
    rf"|(?:%|percent|half|lots?|number|\d) of"
    r"|(?:slow|down|broken|\w+ing|fails|errors|out) (?:for|to))"
    rf" (?:\w+ )??{_PERSON}s?(?![\w-]| (?:service|svc|api|db|pod)))"
    r"|(?<=哪些|多少|部分|很多|所有|大量)用户(?!服务)"
    r"|用户们?(?=反[馈映]|投诉|说|报告|抱怨|看|收|都|无法|不能|没|登|[打付下进用]不|被)"
)
_SPELT_AS_A_SERVICE = re.compile(
    r"(?<![\w-])[a-z][\w-]{0,80}[-_](?:service|svc)(?![\w-])", re.A | re.I
)
_MAX_NAME_WORDS = 12

# Han, kana and hangul: scripts in which spaces do not mark where a word ends.
_CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0002ffff"
_CJK_RUN_OR_WORD = f"([{_CJK}]+)|([^\\W_{_CJK}]+)"  # slow to compile, so only when it is needed
_ACCENTS = re.compile("[\u0300-\u036f]")


class ServiceNames:
    """Looks up the known services by name, by alias or by a loose spelling."""

    def __init__(
        self,
        known: Collection[str],
        aliases: Mapping[str, str],
        plain: Mapping[str, str] | None = None,
        other_names: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """`plain` maps `shop/checkout` to `checkout`, so that one word finds all of that name.

        `other_names` holds a server's product and host, for names that no service has.
        """
        self.known, self._aliases, self._plain = sorted({*known}), aliases, plain or {}
        self._exact: defaultdict[str, list[str]] = defaultdict(list)
        self._loose: defaultdict[str, list[str]] = defaultdict(list)
        self._as_written: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.known:
            for spelling in {name, self._plain.get(name, name)}:
                self._as_written[spelling].append(name)
            self._add(name, [name])
            self._add(self._plain.get(name, name), [name])
        self._other_names = other_names or {}
        others = ((other, name) for name in self.known for other in self._other_names.get(name, ()))
        for other, name in [pair for pair in others if not self.resolve(pair[0])]:
            self._add(other, [name])
        for alias, services in [(alias, self.resolve(to)) for alias, to in aliases.items()]:
            self._add(alias, services)

    def _add(self, name: str, services: list[str]) -> None:
        if spelling := "".join(_words(name)):
            self._exact[spelling] += services
            self._loose[_loose_spelling(spelling)] += services

    def _lookup(self, words: list[str]) -> list[str]:
        spelling = "".join(words)
        services = self._exact.get(spelling) or self._loose.get(_loose_spelling(spelling))
        english = _CHINESE_NOUNS.get(_loose_spelling(spelling), ())
        translated = (self._lookup(_words(name)) for name in english)
        return list(dict.fromkeys(services or next(filter(None, translated), [])))

    def resolve(self, name: str) -> list[str]:
        """Return the closest matches, ignoring case, separators, plurals and a -service suffix."""
        return list(self._as_written.get(name, ())) or self._lookup(_words(name))

    def including(self, services: Collection[str]) -> "ServiceNames":
        return ServiceNames({*self.known, *services}, self._aliases, self._plain, self._other_names)

    def named_in(self, question: str, *, plurals: bool = True) -> list[str]:
        """Return the services that a question mentions.

        If `plurals` is false, "users", "orders" and 订单 are ordinary words unless they match
        exactly.
        """
        text = _IDIOMS.sub(" ", question)
        if plurals or not text.isascii():
            text = _without_people(text)
        words = _words(text)
        mentioned: list[str] = []
        start = 0
        while start < len(words):
            # The longest phrase wins: "order history" is not "order".
            for stop in range(min(len(words), start + _MAX_NAME_WORDS), start, -1):
                spelling = "".join(words[start:stop])
                everyday = _PLURAL.search(spelling) or spelling in _CHINESE_NOUNS
                plain_word = not plurals and everyday and spelling not in self._exact
                if not plain_word and (services := self._lookup(words[start:stop])):
                    spelt = [name for name in services if self._plain.get(name, name) in question]
                    other_words = words[:start] + words[stop:]
                    mentioned += self._narrow_by_place(spelt or services, other_words)
                    start = stop - 1
                    break
            start += 1
        return list(dict.fromkeys(mentioned))

    def _narrow_by_place(self, namesakes: list[str], words: list[str]) -> list[str]:
        """Choose among services of one name: "checkout in staging" is `staging/checkout`."""
        text = f" {' '.join(words)} "

        def is_meant(name: str) -> bool:
            places = name.removesuffix(self._plain.get(name, name)).split("/")
            return any(f" {' '.join(_words(place))} " in text for place in places if _words(place))

        return list(filter(is_meant, namesakes)) or namesakes

    def unknown_in(self, question: str) -> list[str]:
        """Return the words that end in -service or -svc, but match no known service."""
        names = dict.fromkeys(_SPELT_AS_A_SERVICE.findall(question))
        return [name for name in names if not self.resolve(name)]

    def nearest(self, name: str, most: int = 3) -> list[str]:
        """Return the known names that are spelled most like `name`, as suggestions."""
        wanted = _loose_spelling("".join(_words(name)))

        def likeness(service: str) -> float:
            spelling = _loose_spelling("".join(_words(service)))
            return SequenceMatcher(None, wanted, spelling).ratio() + (wanted in spelling)

        return sorted(self.known, key=likeness, reverse=True)[:most]


def search_terms(text: str) -> list[str]:
    """Split text into full-text search terms: folded words, and overlapping CJK character pairs.

    Order and repeats are kept. A term has only letters and digits, so between double quotes it is
    never FTS5 syntax.
    """
    if text.isascii():
        return re.findall("[a-z0-9]+", text.lower())
    terms = []
    for characters, word in re.findall(_CJK_RUN_OR_WORD, fold(text)):
        if word or len(characters) == 1:
            terms.append(word or characters)
        else:
            terms += [characters[at : at + 2] for at in range(len(characters) - 1)]
    return terms


def fold(text: str) -> str:
    """Remove case, accents and full-width forms from text."""
    if text.isascii():
        return text.lower()
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", plain)


def _without_people(text: str) -> str:
    """Remove "users" and the like where they are people: "users are seeing a blank page"."""
    if not any(word in text.lower() for word in _PERSONS):
        return text
    person = "|".join(_PERSONS)
    return re.sub(_PEOPLE, lambda match: re.sub(rf"(?i)(?:{person})s?", " ", match[0]), text)


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _loose_spelling(spelling: str) -> str:
    """Remove a -service suffix and a plural ending, and spell a product one way."""
    if is_exporter(spelling.replace("exporter", "-exporter")):
        spelling = without_exporter(spelling)
    spelling = with_usual_product_name(spelling)
    return _PLURAL.sub("", re.sub(r"(?<=..)ies$", "y", _SUFFIX.sub("", spelling)))
