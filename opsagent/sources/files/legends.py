"""Names a table's series: reads the service, metric and labels from a legend and a row's cells."""

import re
from collections.abc import Collection, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from opsagent.domain.signals import Signal
from opsagent.sources.files.families import FAILED, HTTP_STATUS, Origin
from opsagent.sources.files.metrics import SeriesKey, series_key
from opsagent.sources.files.numbers import NO_VALUE, Scale, scale_of
from opsagent.sources.files.services import (
    Owner,
    first_of,
    normalize_name,
    owner_from_labels,
    without_pod_suffix,
)
from opsagent.sources.identity import NAMESPACE_LABELS
from opsagent.sources.matchers import REJECTED, is_outcome_label
from opsagent.sources.metric_names import (
    is_liveness,
    known_words,
    meaning_of,
    outcome_of,
    words_in,
)

_BRACKETED = re.compile(r"(.*\S)\s*[(\[]([^()\[\]]+)[)\]]")
_SELECTOR = re.compile(r"([A-Za-z_:][\w:.]*)?\s*(\{.*\})")
_PAIR = re.compile(
    r'"?([A-Za-z_][\w.]*+)"?\s*+[=:]\s*+(?:"((?>(?:[^"\\]++|\\.)*))"|([^\s,;{}"]++))'
)
_NO_LEGEND = re.compile(r"(?i)(?:metric.)?val(?:ues?)?(?:[ .]#?\w+)?|[a-z]-series|.*\w\(.*\).*")
_TOKEN = re.compile(r"[^\s,|()\[\]]+")
_STATISTIC = re.compile(r"(?i)p\d{2,3}|avg|average|mean|median|max|min")
_JOINED_STATUS = re.compile(r"(?i)(.*[^\d\W].*?)[-_.:/]([2-5](?:\d\d|xx))")
_METHOD = re.compile("GET|POST|PUT|PATCH|DELETE|HEAD|OPTIONS")
_STATUS_CODES = frozenset(str(status.value) for status in HTTPStatus if status >= 200)
_BY_STATUS = (Signal.TRAFFIC, Signal.ERRORS)
_REASONS = "|".join(re.escape(status.phrase) for status in HTTPStatus)
_SPELLED_STATUS = re.compile(
    rf"(?i)(?:\b(?:http|status|code):? +)*\b({HTTP_STATUS})\b(?: +(?:{_REASONS})\b)?"
)
_STATUS_WORD = re.compile(f"(?i)(?=[a-z])(?:ok|success|{FAILED}|{REJECTED})")
_SEPARATORS = " -–—:/._"

_LABEL_SETS = ("labels", "tags", "dimensions", "attributes")
_STATISTIC_LABELS = ("quantile", "percentile", "stat", "statistic", "aggregation", "agg")
# A label like these says where or how a service runs, and is never its name.
_ASPECTS = frozenset(
    {"le", "method", "endpoint", "uri", "route", "path", "handler", "operation", "version", "unit"}
    | {"region", "zone", "az", "env", "environment", "cluster", "shard", "partition", "replica"}
    | {"tenant", "customer", "column", "legend", "port", "status_class", *NAMESPACE_LABELS}
)
_HOSTS = ("target", "upstream", "backend", "host", "hostname", "server", "instance", "node")
# These may stand in a metric's name, but do not say what it measures.
_FILLER_WORDS = frozenset(
    {"rate", "per", "total", "count", "of", "avg", "average", "mean", "max", "min", "up", "http"}
    | {"grpc", "jvm", "process", "container", "second", "minute", "responses", "time", "used"}
)


class _Legend(NamedTuple):
    service: str
    metric: str  # empty if the title must say
    labels: dict[str, str]


def without_unit(name: str) -> tuple[str, Scale]:
    """Split a name such as `latency (ms)`."""
    match = _BRACKETED.fullmatch(name)
    if match and (scale := scale_of(match[2])) and scale.unit and outcome_of(match[2]) is None:
        return match[1], scale
    return name, Scale()


class SeriesNamer:
    """Makes the key of each series in one table."""

    def __init__(self, title: str, legends: Sequence[str], varying: Collection[str]) -> None:
        """`legends` are the names in the table's header, or in its metric column.

        Among the labels with unknown names, only a `varying` one can name the service.
        """
        self._varying = [key for key in varying if not (key in _ASPECTS or is_outcome_label(key))]
        self._title, meaning = title, meaning_of(title)
        by_status = {"status", "code", "codes", "responses"}.intersection(words_in(title))
        self._title_measures = bool(meaning or by_status or is_liveness(title))
        self._has_statuses = meaning.signal in _BY_STATUS if meaning else True
        legends = [without_unit(legend)[0] for legend in legends]
        self._prefixed = _prefixed_services(legends)
        self._lists_metrics = any(map(_measures, legends))
        # A word such as "internal" is a status only beside one that means success.
        last_words = {word for legend in legends for word in words_in(legend)[-1:]}
        counts = meaning.signal is Signal.TRAFFIC if meaning else bool(by_status)
        self._has_status_words = counts and not last_words.isdisjoint(("ok", "success"))

    def key(self, name: str, cells: Mapping[str, str]) -> SeriesKey:
        """Return the key of the series called `name`, in a row with these label cells."""
        labels = _row_labels(cells)
        if selector := _SELECTOR.fullmatch(name):
            name, labels = selector[1] or "", _pairs(selector[2]) | labels
            if "service" not in cells:
                return series_key(labels | ({"__name__": name} if name else {}), self._title)
        owner = _owner(labels)
        if not owner and "service" in cells:
            raise ValueError("the service or the metric is missing")
        legend = self._measure(name) if owner else self._legend(name)
        labels |= legend.labels
        statistic = _statistic(first_of(labels, _STATISTIC_LABELS))
        labels = {key: value for key, value in labels.items() if key not in _STATISTIC_LABELS}
        metric = legend.metric or self._title
        if statistic and not (legend.metric or self._title_measures):
            metric = "latency" if statistic.startswith("p") else metric
        if not owner:
            owner = self._owner_of(legend, labels)
        if statistic:
            is_total = statistic in ("count", "sum")
            metric = f"{metric}_{statistic}" if is_total else f"{statistic} {metric}"
        origin = Origin.TABLE if legend.metric else Origin.TITLE
        return SeriesKey(owner, normalize_name(metric), None, tuple(sorted(labels.items())), origin)

    def _measure(self, name: str) -> _Legend:
        """Read a name that stands beside a service, and so says what was measured."""
        if not name or (_NO_LEGEND.fullmatch(name) and not meaning_of(name)):
            return _Legend("", "", {} if name.lower() in ("", "value") else {"legend": name})
        if _STATISTIC.fullmatch(name):
            return _Legend("", "", {"stat": name})
        if name.lower() == "count" and self._title_measures and self._has_statuses:
            return _Legend("", "", {})
        return _Legend("", name, {})

    def _legend(self, text: str) -> _Legend:
        """Read a name that may hold a service, a metric, a status, a statistic and an endpoint."""
        if text in self._prefixed:
            return _Legend(*self._prefixed[text], {})
        if _NO_LEGEND.fullmatch(text) and not _STATISTIC.search(text.rpartition("(")[2]):
            is_metric = not self._title_measures and meaning_of(text)
            return _Legend("", text, {}) if is_metric else _Legend("", "", {"legend": text})
        labels = _pairs(text) if "=" in text else {}
        tokens = _TOKEN.findall(
            _SPELLED_STATUS.sub(r"\1", _PAIR.sub(" ", text) if labels else text)
        )
        if self._has_status_words and tokens and _STATUS_WORD.fullmatch(tokens[-1]):
            labels["status"] = tokens.pop()
        rest = [kept for token in tokens if (kept := self._without_labels(token, labels))]
        # The words that describe a metric come first or last, and the others name the service.
        named = [at for at, token in enumerate(rest) if not _describes(token)]
        service = rest[named[0] : named[-1] + 1] if named else []
        metric = " ".join([*rest[: named[0]], *rest[named[-1] + 1 :]] if named else rest)
        if metric.lower() in ("total", "all", "count") and self._title_measures:
            metric = ""
        elif not _measures(metric):
            service, metric = rest, ""
        name = text if service == _TOKEN.findall(text) else " ".join(service).strip(_SEPARATORS)
        if not self._title_measures and not self._names_service(name, metric, labels):
            return _Legend("", text, {})  # a table of one service, with a metric in each column
        if "status" in labels and metric and outcome_of(metric.lower()) is not None:
            metric = ""  # as in "billing 503 errors"
        if (workload := without_pod_suffix(name)) != normalize_name(name):
            labels["pod"] = name
        return _Legend(workload, metric, labels)

    def _names_service(self, name: str, metric: str, labels: Mapping[str, str]) -> bool:
        """Return whether a legend, in a table whose title says nothing, is more than a metric."""
        if name and (metric or _measures(name) or (self._lists_metrics and not labels)):
            return False
        return not metric or bool(labels.keys() - {"stat", "status"})

    def _without_labels(self, token: str, labels: dict[str, str]) -> str:
        """Move a token that is a status, a statistic, a method or a path into `labels`."""
        bare = token.strip("-–—:")
        joined = _JOINED_STATUS.fullmatch(bare) if self._has_statuses else None
        if re.fullmatch(HTTP_STATUS, bare, re.I) and (self._has_statuses or _is_status(bare)):
            labels["status"] = bare.lower()
        elif _STATISTIC.fullmatch(bare):
            labels["stat"] = bare
        elif _METHOD.fullmatch(bare):
            labels["method"] = bare
        elif bare.startswith("/") and bare != "/":
            labels["endpoint"] = bare
        elif joined and _is_status(joined[2]) and joined[1].lower() not in ("non", "not"):
            labels["status"] = joined[2].lower()
            return joined[1]
        else:
            return token if token.strip(_SEPARATORS) else ""
        return ""

    def _owner_of(self, legend: _Legend, labels: Mapping[str, str]) -> Owner:
        namespace = first_of(labels, NAMESPACE_LABELS)
        if legend.service:
            return Owner(legend.service, namespace)
        if owner := _owner(labels):
            return owner
        unknown = [labels[key] for key in self._varying if key in labels]
        if name := first_of(labels, _HOSTS) or (unknown[0] if len(unknown) == 1 else ""):
            return Owner(without_pod_suffix(name), namespace)
        if self._title_measures:
            return Owner("", namespace)
        return Owner(without_pod_suffix(self._title), namespace, guessed=True)


def _row_labels(cells: Mapping[str, str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, cell in cells.items():
        if name in _LABEL_SETS and (pairs := _pairs(cell)):
            labels |= pairs
        elif cell.lower() not in NO_VALUE or (cell and name == "service"):
            # A data frame writes the whole numbers of a column with gaps as 500.0.
            is_code = is_outcome_label(name) and cell[-2:] in (".0", ",0")
            labels[name] = normalize_name(cell[:-2] if is_code else cell)
    return labels


def _pairs(text: str) -> dict[str, str]:
    """Parse labels written as `{a="b"}`, `a=b, c=d`, `a:b` or JSON."""
    found = _PAIR.findall(text)
    return {name.lower().replace(".", "_"): quoted or bare for name, quoted, bare in found}


def _owner(labels: Mapping[str, str]) -> Owner | None:
    if service := labels.get("service"):
        return Owner(service, first_of(labels, NAMESPACE_LABELS))
    return owner_from_labels(labels)


def _statistic(text: str) -> str:
    """Spell a statistic as a metric's name would, so that 0.99 and 99 become p99."""
    if number := re.fullmatch(r"0[.,](\d+)|(\d\d)(?:[.,](\d+)|th|%)?", text):
        return f"p{number[1]:0<2}" if number[1] else f"p{number[2]}{(number[3] or '').rstrip('0')}"
    spellings = {"average": "avg", "median": "p50", "samplecount": "count", "maximum": "max"}
    return spellings.get(text.lower(), text.lower())


def _is_status(text: str) -> bool:
    return text in _STATUS_CODES or not text.isdigit()


def _describes(token: str) -> bool:
    """Return whether a token has only words that metrics are named with."""
    words = words_in(token)
    is_known = [word in known_words() or word in _FILLER_WORDS or word == "all" for word in words]
    return bool(words) and all(is_known)


def _measures(name: str) -> bool:
    is_outcome = any(outcome_of(word) is not None for word in words_in(name))
    return bool(meaning_of(name) or is_liveness(name) or (is_outcome and _describes(name)))


def _prefixed_services(legends: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Split legends such as `cart_latency_ms`, if each has a prefix and some share a metric."""
    split = {}
    for legend in legends:
        breaks = (match.span() for match in re.finditer(r"[\s:/._-]+", legend))
        for start, end in breaks:
            service, metric = legend[:start], legend[end:]
            if _describes(metric) and _measures(metric):
                if not (_describes(service) or _measures(service) or _TOKEN.findall(service)[1:]):
                    split[legend] = without_pod_suffix(service), metric
                break
    services, metrics = ({parts[n] for parts in split.values()} for n in (0, 1))
    is_pattern = len(services) > 1 and len(metrics) < len(split) == len(set(legends))
    return split if is_pattern and len({*split.values()}) == len(split) else {}
