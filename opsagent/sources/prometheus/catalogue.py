"""The known families of metrics: their keys, their loading, and the types of their queries."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError

from opsagent.domain.model import Model
from opsagent.domain.signals import Signal, Subtype
from opsagent.errors import UsageError
from opsagent.sources.identity import NAMESPACE_LABELS, SERVICE_LABELS
from opsagent.sources.matchers import SUCCEEDED
from opsagent.sources.metric_names import Meaning
from opsagent.sources.prometheus.promql import metrics_in, syntax_error
from opsagent.util.units import Unit

_REPLICA_LABELS = ("k8s_pod_name", "exported_instance", "pod", "kubernetes_pod_name", "instance")

# Where two families measure the same thing of a service, the earlier one is used.
_FAMILY_FILES = (
    *("requests", "proxies", "runtimes", "containers", "hosts", "collector"),
    *("databases", "middleware"),
)

# Any other name was once free, so a user's family of that name may have nothing to do with ours.
_ORIGINAL_NAMES = re.compile(
    "micrometer(-client|-process)?|otel-(http|http-client|rpc|pool)(-old)?|flask|grpc(-client)?"
    "|otel-(rpc|database)-client|http(-histogram)?|(span-metrics|traefik)(-old)?|kafka"
    "|tempo|ingress-nginx|envoy|service-graph|hikari(-tracker)?|go(-sql)?|tomcat|executor|process"
    "|jvm(-gc|-otel|-client)?|cadvisor(-docker)?|kube-(pods|deployments)|node|postgres|mysql|redis"
    "|(istio|linkerd)(-callers)?"
)

NO_FAILURES_YET = ""  # the template for a failure counter that does not exist yet


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_list_or_default(value: object) -> object:
    return SERVICE_LABELS if value == "default" else _as_list(value)


_Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_:][A-Za-z0-9_:]*$")]
_Names = Annotated[tuple[_Name, ...], BeforeValidator(_as_list)]
_Texts = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


class SignalRule(Model):
    signal: Signal
    unit: Unit
    query: str
    otherwise: _Texts = ()  # queries for the services that lack the metrics of the first
    measure: str = ""
    subtype: Subtype | None = None
    keep: _Names = ()
    above: float = 0.0
    needs: _Names = ()  # labels that only some versions of the exporter write
    enabled: bool = True

    @property
    def queries(self) -> tuple[str, ...]:
        return (self.query, *self.otherwise)


class LimitRule(Model):
    of: Signal
    measure: str
    subtype: Subtype | None = None
    unit: Unit
    query: str
    keep: _Names = ()


class CollectorRule(Model):
    """How an exporter says that it could not read something that the family's signals need."""

    failed: _Texts  # one query for each way in which the exporter's versions say so
    needed: _Texts = ()  # signs that it matters, although the collector has never worked
    reads: str = ""
    fix: str = "The exporter's log says why."
    keep: _Names = ()
    enabled: bool = True


class InfoLabel(Model):
    """A label that says something about a target, on one of that target's metrics."""

    metric: _Name
    label: _Name


class Family(Model):
    """The metrics of one kind of instrumentation. docs/reference/sources.md explains the fields."""

    enabled: bool = True
    service: _Names = SERVICE_LABELS
    namespace: _Names = NAMESPACE_LABELS
    relayed: bool = False
    opentelemetry: bool = False
    found_by: _Name | None = None
    replica: _Names | None = None
    where: str = ""
    caller: Annotated[tuple[_Name, ...], BeforeValidator(_as_list_or_default)] = ()
    caller_namespace: _Names = NAMESPACE_LABELS

    product: str = ""  # its entry in domain/products.toml
    exporter: bool = False  # a separate process exposes these metrics on the server's behalf
    name_in: InfoLabel | None = None
    address_in: InfoLabel | None = None

    requests: _Names = ()
    failures: _Names = ()
    duration: _Names = ()
    finer: _Names = ()
    unit: Literal["s", "ms"] = "s"
    failed: _Texts | None = None
    succeeded: str = SUCCEEDED
    timed: str = ""
    endpoint: _Names = ()
    protocol: str = ""
    seen: str = ""

    signals: dict[str, SignalRule] = Field(default_factory=dict)
    limits: tuple[LimitRule, ...] = ()
    collectors: dict[str, CollectorRule] = Field(default_factory=dict)

    @property
    def request_metrics(self) -> list[str]:
        parts = ("", "_bucket", "_sum", "_count")
        timers = (timer + part for timer in (*self.duration, *self.finer) for part in parts)
        return [*self.requests, *self.failures, *timers]

    @property
    def metrics(self) -> list[str]:
        """The names of all the metrics that its queries may read."""
        queries = [query for rule in self.signals.values() for query in rule.queries]
        queries += self.further_queries
        return [*self.request_metrics, *(name for query in queries for name in metrics_in(query))]

    @property
    def further_queries(self) -> list[str]:
        """The queries that measure no signal: those of its limits and its collectors."""
        checks = (q for rule in self.collectors.values() for q in (*rule.failed, *rule.needed))
        return [*(rule.query for rule in self.limits), *checks]

    @property
    def replica_labels(self) -> tuple[str, ...]:
        """The labels that name a replica. In a proxy's metrics they would name the proxy's."""
        default = () if self.seen else _REPLICA_LABELS
        return default if self.replica is None else self.replica

    @property
    def is_scraped_from_the_service(self) -> bool:
        """Whether the service exposes these metrics itself, rather than a kubelet or exporter."""
        return not self.seen and ("job" in self.service or self.replica is None)


@dataclass(frozen=True, slots=True)
class Probe:
    """A query template that measures one signal."""

    meaning: Meaning
    query: str
    # A service gets one probe per slot, so that its requests are not counted twice.
    slot: str
    also_fills: str = ""
    keep: tuple[str, ...] = ()
    above: float = 0.0
    blur: int = 0  # seconds that each sample already averages over
    # The query's two rates. They are divided locally, so that the server computes each only once.
    quotient: tuple[str, str] | None = None


@dataclass(frozen=True, slots=True)
class Requests:
    """Query templates for a family's requests, each grouped by $by."""

    count: str
    failures: str | None = None
    seconds: str | None = None
    timed: str | None = None  # the requests that `seconds` is the total of
    p99: str | None = None
    rejected: str | None = None
    unclear: str | None = None  # requests whose status is missing or not understood
    status_labels: tuple[str, ...] = ()
    unlabelled: str | None = None  # requests with no status at all
    first_failures: str | None = None  # the first sample of a new series, which a rate misses

    @property
    def error_ratio(self) -> str | None:
        if self.failures == NO_FAILURES_YET:
            return f"0 * {self.count}"
        return self.share_of(self.failures)

    def share_of(self, part: str | None) -> str | None:
        # The `or` gives zero, not nothing, until the first such request creates its series.
        return part and f"({part} or 0 * {self.count}) / {self.count}"

    @property
    def mean(self) -> str | None:
        return self.seconds and f"{self.seconds} / {self.timed}"


@dataclass(frozen=True, slots=True)
class FamilyQueries:
    name: str
    family: Family
    probes: tuple[Probe, ...]
    presence: str  # a selector that every service of the family has series for
    requests: Requests | None = None
    deferred_p99: Probe | None = None  # too costly to run for every service


def load_catalogue(additions: Mapping[str, Any], where: str) -> dict[str, Family]:
    """Merge the user's families with the built-in ones. New ones come first, so they win."""
    built_in = {
        f"built-in {name}" if _is_namesake(name, additions.get(name)) else name: table
        for name, table in _built_in_tables().items()
    }
    tables = _deep_merge(
        {name: {} for name in additions if name not in built_in} | built_in, additions
    )
    families = {}
    for name, table in tables.items():
        if isinstance(table, dict) and (parent := tables.get(str(table.get("like")))):
            table = _deep_merge(
                parent, {key: value for key, value in table.items() if key != "like"}
            )
        if isinstance(addition := additions.get(name), dict) and "failed" in addition:
            table = {"succeeded": ".+"} | table  # assume that the user listed every failure
        try:
            family = Family.model_validate(table)
        except ValidationError as error:
            raise _usage_error(error, f"catalogue.{name}", where) from None
        if name in additions:
            _check_family(family, f"catalogue.{name}", where, list(built_in))
        if family.enabled:
            families[name] = family
    return families


def _is_namesake(name: str, addition: Any) -> bool:
    """Return whether the user's table is a whole family that only shares a built-in one's name."""
    if not isinstance(addition, dict) or _ORIGINAL_NAMES.fullmatch(name):
        return False
    if "like" in addition:
        return True
    try:
        family = Family.model_validate(addition)
    except ValidationError:
        return False
    return bool(family.requests or family.duration or family.signals)


@cache
def built_in_families() -> Mapping[str, Family]:
    return load_catalogue({}, "")


@cache
def _built_in_tables() -> dict[str, Any]:
    folder = files(__package__) / "families"
    texts = ((folder / f"{name}.toml").read_text("utf-8") for name in _FAMILY_FILES)
    return {name: table for text in texts for name, table in tomllib.loads(text).items()}


def _deep_merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _deep_merge(base.get(key), value) for key, value in changes.items()}}


def _check_family(family: Family, key: str, where: str, built_in: list[str]) -> None:
    if not (family.requests or family.duration or family.signals):
        near = get_close_matches(key.partition(".")[2], built_in, 1)
        raise UsageError(
            f"{key} in {where} measures nothing.",
            f"Did you mean {near[0]}?" if near else "Give it requests, duration or signals.",
        )
    matchers = {"where": [family.where], "timed": [family.timed], "failed": family.failed or ()}
    for field, texts in matchers.items():
        for text in filter(None, texts):
            if problem := syntax_error(f"metric{{$where,{text}}}"):
                fix = """Write label matchers, such as 'status=~"5.."'."""
                raise UsageError(f"{key}.{field} in {where} is wrong: {problem}.", fix)
    queries = [(f"signals.{n}.query", rule.query) for n, rule in family.signals.items()]
    queries += [
        (f"signals.{n}.otherwise", query)
        for n, rule in family.signals.items()
        for query in rule.otherwise
    ]
    queries += [(f"limits.{n}.query", rule.query) for n, rule in enumerate(family.limits)]
    queries += [
        (f"collectors.{n}.{field}", query)
        for n, rule in family.collectors.items()
        for field, texts in (("failed", rule.failed), ("needed", rule.needed))
        for query in texts
    ]
    for name, query in queries:
        complete = metrics_in(query) and "$by" in query
        if problem := syntax_error(query) if complete else "it needs $by and {$where}":
            raise UsageError(
                f"{key}.{name} in {where} is wrong: {problem}.",
                "Write it like 'sum by ($by) (rate(jobs_total{$where}[$range]))'.",
            )


def _usage_error(error: ValidationError, key: str, where: str) -> UsageError:
    first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    path = ".".join([key, *map(str, first["loc"])])
    if first["type"] != "extra_forbidden":
        reason = first["msg"].removeprefix("Input ")
        return UsageError(
            f"{path} in {where} is wrong: {reason}.",
            "See docs/reference/sources.md in opsagent's repository.",
        )
    rules: dict[object, type[Model]] = {"limits": LimitRule, "collectors": CollectorRule}
    rule = rules.get(first["loc"][0], SignalRule)
    known = list((rule if len(first["loc"]) > 1 else Family).model_fields)
    near = get_close_matches(str(first["loc"][-1]), known) or known
    return UsageError(f"{where} has an unknown key, {path}.", f"Try: {', '.join(near)}.")


def measure_of(family: Family, noun: str, statistic: str = "") -> str:
    """Return a measure's name for reports, such as "p99 gRPC latency"."""
    return " ".join(filter(None, [statistic, family.protocol, noun, family.seen]))


def unclear_probe(family: Family, requests: Requests) -> Probe | None:
    """Return a probe for the requests whose status shows neither success nor failure."""
    if not requests.unclear:
        return None
    measure = measure_of(family, "requests")
    meaning = Meaning(Signal.OTHER, measure, Unit.PER_SECOND, subtype=Subtype.UNKNOWN_STATUS)
    return Probe(meaning, requests.unclear, "", keep=requests.status_labels)


def first_failures_probe(family: Family, requests: Requests) -> Probe | None:
    if not (failures := requests.first_failures):
        return None
    meaning = Meaning(Signal.ERRORS, measure_of(family, "rate of first failures"), Unit.PER_SECOND)
    return Probe(meaning, failures, "")
