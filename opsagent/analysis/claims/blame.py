"""The causes that a sentence asserts. A weak model blames load whatever the evidence shows."""

import re
from collections.abc import Iterator

from opsagent.analysis.causes import kind_shown_by
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import Signal

_WORDS = {
    Kind.TRAFFIC: r"\b(over)?load(ed)?\b|\btraffic|\bdemand\b|volume of req|流量|负载|请求量",
    Kind.CPU: r"cpu|throttl",
    Kind.MEMORY: r"memory|\bheap\b|\bgc\b|garbage|\boom\b|内存",
    Kind.DISK: r"\bdisk|磁盘",
    Kind.CONNECTION_POOL: r"\bpool|连接池",
    Kind.DNS: r"\bdns\b|域名",
    Kind.CERTIFICATE: r"certificate|\btls\b|证书",
    Kind.NETWORK: r"\bnetwork|网络",
    Kind.CRASH: r"\bcrash|崩溃|宕机",
    Kind.CHANGE: r"\bdeploy|\brollout|\brelease\b|发布|部署",
}
_CLAUSE = re.compile(
    r"[;:；。，]|\.\s|,? (?:but|while|whereas|although|so|because|due to|caused by) |, and "
)
DENIES = re.compile(
    r"\b(no|not|nor|neither|never|nothing|without|normal(ly)?|stable|steady|flat|unchanged|healthy"
    r"|stay(ed|s)?|remain(ed|s)?|usual|fine|rul(es|ed|ing) out|rather than|unlikely)\b|n't"
    r"|正常|平稳|稳定|不变|没有|不是|并非|排除|健康|[未无]"
)
HEDGES = re.compile(
    r"\b(may|might|could|possibl[ey]|perhaps|unclear|inconclusive|cannot|not enough|insufficient)\b"
    r"|可能|或许|不足|无法|不确定"
)


def asserted_causes(text: str) -> Iterator[Kind]:
    """Those named in a clause that neither denies them nor offers them as a guess."""
    for clause in _CLAUSE.split(text):
        if not (DENIES.search(clause) or HEDGES.search(clause)):
            yield from (kind for kind, words in _WORDS.items() if re.search(words, clause))


def opens_with_a_denial(text: str) -> bool:
    """As "order-service is healthy" does, and "order-service could not connect" does not."""
    first = re.split(r",\s", _CLAUSE.split(text)[0])[0]
    return bool(
        DENIES.search(re.sub(r'"[^"]*"|not available|could not|no longer|无法|无可用', "", first))
    )


def shows(fact: Evidence, kind: Kind) -> bool:
    if not fact.moved:
        return False
    said = re.search(_WORDS[kind], fact.statement.lower())
    return (
        bool(said)
        or kind_shown_by(fact) is kind
        or (kind, fact.signal) == (Kind.TRAFFIC, Signal.TRAFFIC)
    )
