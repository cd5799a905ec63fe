"""Finds commands and figures that an answer has and its source has not."""

import re

from opsagent.analysis.service_names import fold

_CODE = re.compile(r"```[^\n`]*\n(.*?)```|`+([^`]+)`+", re.S)
_LIST_NUMBER = re.compile(r"(?:^\s*|(?<=[.:;] )|(?<=[。：；]))\d{1,2}(?:[.)] |、)", re.M)
_FIGURE = re.compile(r"(\d+(?:[.,]\d+)*)[ -]?(%|[a-z]+|分钟|小时|秒|天)?")
_UNITS = {
    "%": "% percent",
    "ms": "ms millisecond milliseconds",
    "s": "s sec secs second seconds 秒",
    "min": "m min mins minute minutes 分钟",
    "h": "h hr hour hours 小时",
    "d": "d day days 天",
    "mb": "mb mi mib",
    "gb": "g gb gi gib",
}
_UNIT = {word: unit for unit, words in _UNITS.items() for word in words.split()}
# Outside backticks: a well-known tool or statement, or any word before a flag, to the clause's end.
_BARE_COMMAND = re.compile(
    r"(?:(?<![\w-])(?:kubectl|helm|docker|systemctl|sudo|rm|pkill|curl|wget|ssh|psql|redis-cli|aws"
    r"|gcloud|terraform|git|chmod|DROP|DELETE|TRUNCATE|ALTER|UPDATE|SELECT|FLUSH\w+)\b"
    r"|[\w.-]+(?= --?[a-z0-9]))(?:(?![.,;:)](?:\s|$))[ -~])*",
    re.A,
)
_ADDRESS = re.compile(r"(?:\w+://|(?<![\w/])[.~]?/(?=[a-z]))[!-~]*[\w/]", re.A)


def ungrounded(answer: str, source: str) -> str | None:
    flat, commands = _flat(source), _code(source)
    prose = _CODE.sub(", ", answer)
    for command in [*_code(answer), *map(_flat, _BARE_COMMAND.findall(prose))]:
        # Without its end, such as a --dry-run or a WHERE, it is another command.
        cut = " " in command and any(one.startswith(f"{command} ") for one in commands)
        if command not in commands and (cut or not _within(command, flat)):
            return "a command"
    if not all(_within(address, flat) for address in _ADDRESS.findall(prose)):
        return "an address"
    known = _figures(source)
    known |= {(number, None) for number, _ in known}
    return None if _figures(prose) <= known else "a figure"


def _flat(text: str) -> str:
    return " ".join(text.replace("\\\n", " ").split())


def _within(part: str, whole: str) -> bool:
    return bool(re.search(rf"(?<![\w/-]){re.escape(part)}(?![\w/-])", whole, re.A))


def _code(text: str) -> list[str]:
    found = _CODE.findall(text.replace("\\\n", " "))
    lines = (line for block, span in found for line in (block.split("\n") if block else [span]))
    return [flat for line in lines if (flat := _flat(line).removeprefix("$ ").rstrip(";"))]


def _figures(text: str) -> set[tuple[str, str | None]]:
    found = _FIGURE.findall(fold(_LIST_NUMBER.sub(" ", text)))
    return {(number.replace(",", ""), _UNIT.get(unit)) for number, unit in found}
