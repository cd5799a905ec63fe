"""What a sentence blames. A weak model blames load, or a bystander, whatever the evidence shows."""

import re
from collections.abc import Iterator

from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence

_CAUSE_WORDS = {
    Kind.TRAFFIC: r"\b(over)?load(ed)?\b|\btraffic|\bdemand\b|volume of req|ddos|流量|负载|请求量",
    Kind.CPU: r"cpu|throttl",
    Kind.MEMORY: r"memory|\bheap\b|\bgc\b|garbage|\boom\b|内存",
    Kind.DISK: r"\bdisk|\bspace\b|磁盘",
    Kind.CONNECTION_POOL: r"pool|\bconnections\b|连接",
    Kind.DNS: r"\bdns\b|域名",
    Kind.CERTIFICATE: r"certificate|\btls\b|证书",
    Kind.NETWORK: r"\bnetwork|网络",
    Kind.CRASH: r"\bcrash|\bpanic|崩溃|宕机",
    Kind.QUEUE_LAG: r"\bbacklog|\blag\b|积压",
    Kind.CHANGE: r"\bdeploy|\brollout|\brelease\b|发布|部署",
}
_SYMPTOM_WORDS = {
    Kind.ERRORS: r"error|\bfail|exception|错|失败|异常",
    Kind.LATENCY: r"latency|\bslow|\bp\d\d|慢|延迟",
    Kind.UNKNOWN: r"traffic|request|流量|请求",
}
# Too common to be an accusation, but enough to show that a sentence speaks of the trigger.
_CHANGE_WORDS = (
    r"deploy|roll|releas|version|upgrad|config|commit|\bscal|restart|发布|部署|版本|配置"
)
_UNDOING = re.compile(
    r"\broll(s|ed|ing)?\b.{0,60}\bback\b|rollback|\brevert|\bdowngrad|\bundo|\bredeploy|回滚|回退"
)
_BECAUSE = r"because|due to|caused by|owing to|result of|因为|由于"
_CLAUSE = re.compile(
    rf"[;；。，]|[.:]\s|,? (?:but|while|whereas|although|so) |, and |(?={_BECAUSE})"
)
_GIVES_A_REASON = re.compile(_BECAUSE)
_POINTS_A_FINGER = re.compile(rf"{_BECAUSE}|root cause|culprit|blame|at fault|根因|根本原因")
# Naming a resource is not blaming it.
_AMISS = re.compile(
    rf"{_POINTS_A_FINGER.pattern}|caus|after|high|heav|ris(e|ing)|rose|spik|surg|increas|excess"
    r"|saturat|exhaust|ran out|full|fill|leak|overload|pressure|crash|expir|fail|problem|issue"
    r"|导致|升|高|增|满|耗尽|泄漏|故障|崩溃"
)
_TROUBLE = re.compile(
    r"\bdown\b|outage|broke|incident|unhealthy|\bnot\b|n't|fail|slow|故障|宕|慢|不"
)
_NONE_OF = re.compile(r"\b(no|nothing|neither|without)\b|没有|[未无]")
_WELL = re.compile(
    r"\b(healthy|normal(ly)?|fine|innocent|nothing|no (sign|incident))\b|正常|健康|未发现"
)
_DENIES = re.compile(
    rf"{_NONE_OF.pattern}|{_WELL.pattern}|n't|不是|并非|排除|平稳|稳定|不变|持平"
    r"|\b(not|nor|never|stable|steady|flat|unchanged|rul(es|ed|ing) out|rather than|unlikely)\b"
)
_HEDGES = re.compile(
    r"\b(may|might|could(?! not)|possibl[ey]|perhaps|unclear|inconclusive|cannot tell|not enough"
    r"|insufficient)\b|可能|或许|证据不足|无法(判断|确定)|不确定"
)


def _assertions(text: str) -> Iterator[str]:
    """The clauses that neither deny what they say nor offer it as a guess."""
    clauses = _CLAUSE.split(text.lower())
    return (clause for clause in clauses if not (_DENIES.search(clause) or _HEDGES.search(clause)))


def asserted_causes(text: str) -> Iterator[Kind]:
    for clause in filter(_AMISS.search, _assertions(text)):
        yield from (kind for kind, words in _CAUSE_WORDS.items() if re.search(words, clause))


def blamed_services(text: str, names: ServiceNames) -> set[str]:
    accusing = filter(_POINTS_A_FINGER.search, _assertions(text))
    return {name for clause in accusing for name in names.named_in(clause, plurals=False)[:1]}


def mentions(text: str, kind: Kind) -> bool:
    words = _CAUSE_WORDS | _SYMPTOM_WORDS | {Kind.CHANGE: _CHANGE_WORDS}
    return bool(re.search(words[kind], text.lower()))


def speaks_of_undoing(text: str) -> bool:
    return bool(_UNDOING.search(text.lower()))


def gives_another_reason(text: str, *kinds: Kind) -> bool:
    """Whether a "because" leads to anything but these kinds of cause."""
    reasons = filter(_GIVES_A_REASON.match, _CLAUSE.split(text.lower()))
    return any(not any(mentions(reason, kind) for kind in kinds) for reason in reasons)


def opens_with_health(text: str) -> bool:
    return bool(_WELL.search(re.split(r",\s", _CLAUSE.split(text.lower())[0])[0]))


def says_all_is_well(text: str) -> bool:
    clauses = _CLAUSE.split(text.lower())
    troubled = any(_TROUBLE.search(clause) and not _NONE_OF.search(clause) for clause in clauses)
    return bool(_WELL.search(text.lower())) and not troubled and not any(asserted_causes(text))


def is_hedged(text: str) -> bool:
    return bool(_HEDGES.search(text.lower()))


def shows(fact: Evidence, kind: Kind) -> bool:
    if fact.change:  # abnormal only as a trigger; its description is anyone's words
        return fact.abnormal and kind is Kind.CHANGE
    if kind is Kind.CHANGE:
        return fact.moved and bool(re.search(_CAUSE_WORDS[kind], fact.statement.lower()))
    return fact.moved and (kind_shown_by(fact) is kind or mentions(fact.statement, kind))
