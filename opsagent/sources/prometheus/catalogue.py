"""The families of metrics that are known: the built-in ones, and the user's additions."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from importlib.resources import files
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError

from opsagent.domain.model import Model
from opsagent.domain.signals import Signal, Subtype
from opsagent.errors import UsageError
from opsagent.sources.identity.sightings import NAMESPACE_LABELS, SERVICE_LABELS
from opsagent.sources.prometheus.promql import metrics_in, syntax_error
from opsagent.sources.statuses import SUCCEEDED
from opsagent.util.units import Unit

STATUS_LABELS = (
    *("code", "status", "status_code", "statuscode", "http_status", "http_status_code"),
    *("response_code", "http_response_status_code"),
)
_REPLICA_LABELS = ("k8s_pod_name", "exported_instance", "pod", "kubernetes_pod_name", "instance")


def _several(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _or_default(value: object) -> object:
    return SERVICE_LABELS if value == "default" else _several(value)


_Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_:][A-Za-z0-9_:]*$")]
_Names = Annotated[tuple[_Name, ...], BeforeValidator(_several)]


class SignalRule(Model):
    signal: Signal
    unit: Unit
    query: str
    measure: str = ""
    subtype: Subtype | None = None
    keep: _Names = ()
    above: float = 0.0
    enabled: bool = True


class LimitRule(Model):
    of: Signal
    measure: str
    subtype: Subtype | None = None
    unit: Unit
    query: str
    keep: _Names = ()


class Family(Model):
    enabled: bool = True
    service: _Names = SERVICE_LABELS
    namespace: _Names = NAMESPACE_LABELS
    relayed: bool = False
    replica: _Names | None = None
    where: str = ""
    caller: Annotated[tuple[_Name, ...], BeforeValidator(_or_default)] = ()
    caller_namespace: _Names = NAMESPACE_LABELS

    requests: _Names = ()
    failures: _Names = ()
    duration: _Names = ()
    unit: Literal["s", "ms"] = "s"
    failed: Annotated[tuple[str, ...], BeforeValidator(_several)] | None = None
    succeeded: str = SUCCEEDED
    timed: str = ""
    endpoint: _Names = ()
    protocol: str = ""
    seen: str = ""

    signals: dict[str, SignalRule] = Field(default_factory=dict)
    limits: tuple[LimitRule, ...] = ()

    @property
    def replica_labels(self) -> tuple[str, ...]:
        """What a proxy calls its instance is its own replica, not the service's."""
        default = () if self.seen else _REPLICA_LABELS
        return default if self.replica is None else self.replica

    @property
    def is_scraped_from_the_service(self) -> bool:
        """Unlike what a kubelet or an exporter says about it."""
        return not self.seen and ("job" in self.service or self.replica is None)


def load_catalogue(additions: Mapping[str, Any], where: str) -> dict[str, Family]:
    """The user's new families come first, so they win over the built-in ones."""
    built_in = tomllib.loads(files(__package__).joinpath("catalogue.toml").read_text("utf-8"))
    tables = _merged({name: {} for name in additions if name not in built_in} | built_in, additions)
    families = {}
    for name, table in tables.items():
        if isinstance(table, dict) and (model := tables.get(str(table.get("like")))):
            table = _merged(model, {key: value for key, value in table.items() if key != "like"})
        if isinstance(own := additions.get(name), dict) and "failed" in own:
            table = {"succeeded": ".+"} | table  # whoever lists the failures has listed them all
        try:
            family = Family.model_validate(table)
        except ValidationError as error:
            raise _invalid(error, f"catalogue.{name}", where) from None
        if name in additions:
            _check(family, f"catalogue.{name}", where, list(built_in))
        if family.enabled:
            families[name] = family
    return families


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}


def _check(family: Family, key: str, where: str, built_in: list[str]) -> None:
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


def _invalid(error: ValidationError, key: str, where: str) -> UsageError:
    first = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    path = ".".join([key, *map(str, first["loc"])])
    if first["type"] != "extra_forbidden":
        reason = first["msg"].removeprefix("Input ")
        return UsageError(
            f"{path} in {where} is wrong: {reason}.",
            "See docs/catalogue.md in opsagent's repository.",
        )
    rule = LimitRule if first["loc"][0] == "limits" else SignalRule
    known = list((rule if len(first["loc"]) > 1 else Family).model_fields)
    near = get_close_matches(str(first["loc"][-1]), known) or known
    return UsageError(f"{where} has an unknown key, {path}.", f"Try: {', '.join(near)}.")
