"""The known families of metrics, and the queries for each."""

import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from importlib.resources import files
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError

from opsagent.domain.model import Model
from opsagent.domain.signals import Signal, Subtype
from opsagent.errors import UsageError
from opsagent.sources.identity import NAMESPACE_LABELS, SERVICE_LABELS
from opsagent.sources.matchers import REJECTED, SUCCEEDED, quoted, rejection_pattern
from opsagent.sources.metric_names import Meaning, quantile_in, subtype_in
from opsagent.sources.prometheus.promql import Dialect, metrics_in, syntax_error
from opsagent.util.units import Unit

STATUS_LABELS = (
    *("code", "status", "status_code", "statuscode", "http_status", "http_status_code"),
    *("response_code", "http_response_status_code"),
)
_REPLICA_LABELS = ("k8s_pod_name", "exported_instance", "pod", "kubernetes_pod_name", "instance")

# Where two families measure the same thing of a service, the earlier one is used.
_FAMILY_FILES = ("requests", "runtimes", "containers", "hosts", "databases", "middleware")

_NO_FAILURES_YET = ""  # the template for a failure counter that does not exist yet


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_list_or_default(value: object) -> object:
    return SERVICE_LABELS if value == "default" else _as_list(value)


_Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_:][A-Za-z0-9_:]*$")]
_Names = Annotated[tuple[_Name, ...], BeforeValidator(_as_list)]


class SignalRule(Model):
    signal: Signal
    unit: Unit
    query: str
    measure: str = ""
    subtype: Subtype | None = None
    keep: _Names = ()
    above: float = 0.0
    needs: _Names = ()  # labels that only some versions of the exporter write
    enabled: bool = True


class LimitRule(Model):
    of: Signal
    measure: str
    subtype: Subtype | None = None
    unit: Unit
    query: str
    keep: _Names = ()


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
    unit: Literal["s", "ms"] = "s"
    failed: Annotated[tuple[str, ...], BeforeValidator(_as_list)] | None = None
    succeeded: str = SUCCEEDED
    timed: str = ""
    endpoint: _Names = ()
    protocol: str = ""
    seen: str = ""

    signals: dict[str, SignalRule] = Field(default_factory=dict)
    limits: tuple[LimitRule, ...] = ()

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


class _Timing(NamedTuple):
    seconds: str | None = None
    timed: str | None = None
    p99: str | None = None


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
    first_failures: str | None = None  # the first sample of a new series, which a rate misses

    @property
    def error_ratio(self) -> str | None:
        if self.failures == _NO_FAILURES_YET:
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
    folder = files(__package__) / "families"
    texts = ((folder / f"{name}.toml").read_text("utf-8") for name in _FAMILY_FILES)
    built_in = {name: table for text in texts for name, table in tomllib.loads(text).items()}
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
    rules: dict[str, SignalRule | LimitRule] = {
        f"signals.{n}": r for n, r in family.signals.items()
    }
    rules |= {f"limits.{number}": rule for number, rule in enumerate(family.limits)}
    for name, rule in rules.items():
        complete = metrics_in(rule.query) and "$by" in rule.query
        if problem := syntax_error(rule.query) if complete else "it needs $by and {$where}":
            raise UsageError(
                f"{key}.{name}.query in {where} is wrong: {problem}.",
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
    rule = LimitRule if first["loc"][0] == "limits" else SignalRule
    known = list((rule if len(first["loc"]) > 1 else Family).model_fields)
    near = get_close_matches(str(first["loc"][-1]), known) or known
    return UsageError(f"{where} has an unknown key, {path}.", f"Try: {', '.join(near)}.")


def any_slot(signal: Signal) -> str:
    """Return the slot of a probe that is needed only if no request family gives the signal."""
    return f"any {signal}"


def rate(metric: str, *matchers: str) -> str:
    return f"rate({_selector(metric, *matchers)}[$range])"


def _selector(metric: str, *matchers: str) -> str:
    return f"{metric}{{{','.join(filter(None, ['$where', *matchers]))}}}"


def total(expression: str, by: str = "$by") -> str:
    return f"sum by ({by}) ({expression})"


def family_queries(name: str, family: Family, dialect: Dialect) -> Iterator[FamilyQueries]:
    """Yield a family's queries: none if the server lacks it, two if it has both histogram kinds."""
    probes = list(_signal_probes(family, dialect))
    for presence, requests in _request_forms(family, dialect):
        yield FamilyQueries(
            name, family, (*_request_probes(family, requests), *probes), presence, requests
        )
        probes = []
    if probes:
        query = probes[0].query
        start = query.index(f"{metrics_in(query)[0]}{{")
        yield FamilyQueries(name, family, tuple(probes), query[start : query.index("}", start) + 1])


def _signal_probes(family: Family, dialect: Dialect) -> Iterator[Probe]:
    for name, rule in family.signals.items():
        labelled = dialect.labels.issuperset(rule.needs)
        if rule.enabled and labelled and all(map(dialect.has, metrics_in(rule.query))):
            measure = rule.measure or name.replace("-", " ")
            subtype = rule.subtype or subtype_in(measure, rule.signal)
            quantile = quantile_in(measure)
            meaning = Meaning(rule.signal, measure, rule.unit, subtype=subtype, quantile=quantile)
            yield Probe(meaning, rule.query, name, keep=rule.keep, above=rule.above)


def _request_forms(family: Family, dialect: Dialect) -> Iterator[tuple[str, Requests]]:
    """Yield the presence selector and templates for classic, then for native histograms."""
    counter = next(filter(dialect.has, family.requests), None)
    if family.requests and not counter:
        return
    classic = next((d for d in family.duration if dialect.has(f"{d}_count")), None)
    classic = classic or next((d for d in family.duration if dialect.has(f"{d}_bucket")), None)
    native = next(filter(dialect.has, family.duration), None)
    if count := counter or (classic and f"{classic}_count"):
        timing = _classic_timing(classic, family, dialect) if classic else _Timing()
        timing = _native_timing(native, family) if native and not any(timing) else timing
        failing = next(filter(dialect.has, family.failures), None) if family.failures else count
        failed = _failure_matchers(family, dialect) if failing else []
        rates = " or ".join(rate(failing or "", matcher) for matcher in failed)
        # A counter of failures does not exist until the first one.
        failures = total(rates) if rates else _NO_FAILURES_YET if family.failures else None
        requests = Requests(total(rate(count)), failures, *timing)
        if not family.failures:
            requests = _with_outcomes(requests, partial(rate, count), family, dialect)
        if failed and not family.failures and family.is_scraped_from_the_service:
            requests = replace(requests, first_failures=_first_failures(count, failed))
        yield f"{count}{{$where}}", requests
    if native and not counter:
        outcomes = [
            _native_part("count", native, matcher) for matcher in _failure_matchers(family, dialect)
        ]
        counted = total(_native_part("count", native, ""))
        failures = total(" or ".join(outcomes)) if outcomes else None
        # A summary's quantiles go by the same bare name.
        presence = f'{native}{{$where,quantile=""}}'
        requests = Requests(counted, failures, *_native_timing(native, family))
        yield (
            presence,
            _with_outcomes(requests, partial(_native_part, "count", native), family, dialect),
        )


def _with_outcomes(
    requests: Requests, rate_of: Callable[[str], str], family: Family, dialect: Dialect
) -> Requests:
    """Add templates for rejected requests, and for those whose status is not understood."""
    failed = _failure_matchers(family, dialect)
    # A label such as error_type is absent from a success, so it leaves nothing unclear.
    labels = tuple(
        dict.fromkeys(_label_of(matcher) for matcher in failed if not re.match(r"\w+ ?!", matcher))
    )
    if not labels:
        return requests
    understood = quoted(f"(?i){family.succeeded}|{REJECTED}")

    def any_rejection(label: str) -> str:
        return quoted(f"(?i){rejection_pattern(f'{label} {family.protocol}')}")

    unclear = rate_of(",".join(f"{label}!~{understood}" for label in labels))
    rejected = " or ".join(rate_of(f"{label}=~{any_rejection(label)}") for label in labels)
    return replace(
        requests,
        rejected=total(rejected) if not family.succeeded.startswith(".+") else None,
        unclear=total(f"{unclear} unless ({' or '.join(map(rate_of, failed))})"),
        status_labels=labels,
    )


def _first_failures(count: str, failed: Sequence[str]) -> str:
    """Build a template for the failures in a new counter's first sample, on an older target."""

    def samples(matcher: str, window: str) -> str:
        return f"count_over_time({_selector(count, matcher)}[{window}])"

    firsts = " or ".join(
        f"(min_over_time({_selector(count, matcher)}[$range]) "
        f"and ({samples(matcher, '$range')} == {samples(matcher, '$long')}))"
        for matcher in failed
    )
    older = f"({samples('', '$long')} > {samples('', '$range')})"
    return f"{total(f'({firsts}) and on (job, instance) {older}')} / $seconds"


def _failure_matchers(family: Family, dialect: Dialect) -> list[str]:
    if family.failed is None:
        return [f'{label}=~"5.."' for label in STATUS_LABELS if label in dialect.labels]
    # The first stays even if its label is unseen, as error_type is until the first error.
    others = (matcher for matcher in family.failed[1:] if _label_of(matcher) in dialect.labels)
    return [*family.failed[:1], *others]


def _label_of(matcher: str) -> str:
    return matcher.partition("=")[0].partition("!")[0].strip()


def _in_seconds(expression: str, duration: str, family: Family) -> str:
    milliseconds = duration.endswith(("_milliseconds", "_ms")) or (
        family.unit == "ms" and not duration.endswith("_seconds")
    )
    return f"{expression} / 1000" if milliseconds else expression


def _classic_timing(duration: str, family: Family, dialect: Dialect) -> _Timing:
    timing = {}
    if dialect.has(f"{duration}_bucket"):
        buckets = total(rate(f"{duration}_bucket", family.timed), "le, $by")
        timing["p99"] = _in_seconds(f"histogram_quantile(0.99, {buckets})", duration, family)
    if dialect.has(f"{duration}_sum") and dialect.has(f"{duration}_count"):
        seconds = total(rate(f"{duration}_sum", family.timed))
        timing["seconds"] = _in_seconds(seconds, duration, family)
        timing["timed"] = total(rate(f"{duration}_count", family.timed))
    return _Timing(**timing)


def _native_timing(duration: str, family: Family) -> _Timing:
    rates = rate(duration, family.timed).replace("$range", "$native")
    return _Timing(
        seconds=_in_seconds(total(_native_part("sum", duration, family.timed)), duration, family),
        timed=total(_native_part("count", duration, family.timed)),
        p99=_in_seconds(f"histogram_quantile(0.99, {total(rates)})", duration, family),
    )


def _native_part(part: str, duration: str, matcher: str) -> str:
    return f"histogram_{part}({rate(duration, matcher)})"


def measure_of(family: Family, noun: str, statistic: str = "") -> str:
    """Return a measure's name for reports, such as "p99 gRPC latency"."""
    return " ".join(filter(None, [statistic, family.protocol, noun, family.seen]))


def _request_probes(family: Family, requests: Requests) -> Iterator[Probe]:
    """Yield the probes for traffic, errors, rejections and latency.

    A proxy's traffic and latency are used only if the service reports none. Its errors are always
    used, because it sees the failures of a service that is too broken to count them.
    """
    rejections = requests.share_of(requests.rejected)
    forms = (
        (Signal.TRAFFIC, measure_of(family, "traffic"), Unit.PER_SECOND, requests.count),
        (Signal.ERRORS, measure_of(family, "error rate"), Unit.RATIO, requests.error_ratio),
        (Signal.REJECTIONS, measure_of(family, "rejection rate"), Unit.RATIO, rejections),
        (Signal.LATENCY, measure_of(family, "latency", "p99"), Unit.SECONDS, requests.p99),
        (Signal.LATENCY, measure_of(family, "latency", "mean"), Unit.SECONDS, requests.mean),
    )
    quotients = {
        query: (top, bottom)
        for query, top, bottom in (
            (requests.error_ratio, requests.failures, requests.count),
            (rejections, requests.rejected, requests.count),
            (requests.mean, requests.seconds, requests.timed),
        )
        if top and bottom
    }
    for signal, measure, unit, query in forms:
        stands_in = family.seen and signal is not Signal.ERRORS
        slot = any_slot(signal) if stands_in else f"{signal} {family.protocol}{family.seen}"
        if query:
            meaning = Meaning(
                signal, measure, unit, quantile=0.99 if query == requests.p99 else None
            )
            yield Probe(meaning, query, slot, any_slot(signal), quotient=quotients.get(query))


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
