"""Reads the last lines of containers that fail, and follows them to the cause."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from opsagent.plugin import (
    Assignment,
    Context,
    Host,
    LastWords,
    LineFilter,
    LineKind,
    LineRequest,
    LogLine,
    Span,
    Wanted,
    attempt,
    last_words,
    product_named,
    side_by_side,
)
from opsagent_kubernetes.cluster import Cluster, Key, Problem

# These limits bound the number of requests, however many pods fail.
_MAX_WORKLOADS, _MAX_ADDRESSES = 8, 8
_MAX_LINES, _SECONDS_BEFORE_EXIT, _RECENT_SECONDS = 2000, 30, 900
_UNEXPLAINED = ("crash", "unready")
_CHECK_OF_KIND = {
    "config": "credential",
    "dns": "dns",
    "memory": "oom",
    "disk": "disk",
    "certificate": "certificate",
}
_CHECK_OF_TEXT = {
    r"(?i)already in use|EADDRINUSE": "port-in-use",
    r"(?i)permission denied|read-only file system|operation not permitted": "permission",
    r"(?i)(?:variable|setting|property|config\w*)\b.{0,60}(?:not set|missing|required|invalid)"
    r"|missing (?:required|env)|could not resolve placeholder": "setting",
}
_UNREACHED = re.compile(
    r"(?i)no such host|resol[uv]|unknown ?host|ENOTFOUND|EAI_AGAIN|not known|unavailable"
)


@dataclass(frozen=True)
class LogReader:
    """Reads lines from the run's logs if it has any, and otherwise from the cluster."""

    host: Host
    assignment: Assignment
    cluster: Cluster
    searched: list[str]  # the hosts that logs were searched for

    def last_lines(self, problem: Problem, context: Context) -> list[LogLine]:
        pod, container, now = problem.pod, problem.container, self.cluster.now
        assert pod
        assert container
        finished = container.exit and container.exit.finished
        spans = [(LineKind.FAILURE, Span(now - _RECENT_SECONDS, now + 1))]
        spans += (
            [(LineKind.ALL, Span(finished - _SECONDS_BEFORE_EXIT, finished + 2))]
            if finished
            else []
        )
        for kind, span in reversed(spans):
            if lines := self._stored(problem.key, LineFilter(kind), span, context):
                return lines
        options = {"log": f"{pod.namespace}/{pod.name}/{container.name}"}
        answers = self.host.feeds[0].read(
            Wanted(self.assignment.scope.with_baseline, options=options), context
        )
        logs = [log for answer in answers for log in answer.logs if log.lines]
        # The previous run comes first, and is the one that ended.
        return [
            LogLine(time, problem.key.name, text) for log in logs[:1] for time, text in log.lines
        ]

    def complains(self, key: Key, host: str) -> bool:
        """Return whether a workload has just logged that it could not find a host."""
        if len(self.searched) >= _MAX_ADDRESSES:
            return False
        self.searched.append(host)
        span = Span(self.cluster.now - _RECENT_SECONDS, self.cluster.now + 1)
        search = partial(self._stored, key, LineFilter(LineKind.FAILURE, contains=(host,)), span)
        lines = attempt(f"search the logs for {host}", search, self.assignment.context)
        return any(_UNREACHED.search(line.text) for line in lines or ())

    def _stored(self, key: Key, wanted: LineFilter, span: Span, context: Context) -> list[LogLine]:
        names = self.assignment.names.resolve(key.name)
        names = [name for name in names if self.host.namespace_of(name) in (None, key.namespace)]
        if not (self.host.logs and names):
            return []
        request = LineRequest(span, replace(wanted, services=(names[0],)), _MAX_LINES)
        return self.host.logs.read([request], context)[0]


def with_last_words(problems: Sequence[Problem], reader: LogReader) -> list[Problem]:
    """Quote what each failing container said, and let that decide the check and the culprit."""
    asked, context = reader.assignment.scope.services, reader.assignment.context
    unexplained = [p for p in problems if p.check in _UNEXPLAINED and p.container and not p.ended]
    unexplained.sort(key=lambda problem: (problem.key.name not in asked, -(problem.onset or 0)))
    chosen = unexplained[:_MAX_WORKLOADS]

    def read(problem: Problem) -> LastWords | None:
        action = f"read the log of {problem.key.name}"
        return last_words(attempt(action, partial(reader.last_lines, problem), context) or ())

    said = dict(zip(map(id, chosen), side_by_side(read, chosen, 4), strict=True))
    refined = [
        _refined(reader.cluster, p, words) if (words := said.get(id(p))) else p for p in problems
    ]
    # Those past the limit that began with the clients of a failing datastore are its clients too.
    for store in [problem for problem in refined if problem.check.startswith("datastore")][:1]:
        unread = [
            p
            for p in unexplained[_MAX_WORKLOADS:]
            if abs((p.onset or 0) - (store.onset or 0)) <= 300
        ]
        also = replace(store, explains=frozenset(problem.key for problem in unread))
        refined = [also if problem in unread else problem for problem in refined]
    return refined


def _refined(cluster: Cluster, problem: Problem, words: LastWords) -> Problem:
    quoted = replace(
        problem, text=f'{problem.text}; it logged "{words.text}"', values={"said": words.text}
    )
    if words.datastore and (store := _datastore_of(cluster, problem.key, words)):
        text = f'{problem.key.name} cannot run, and logged "{words.text}"'
        values = {"kind": words.kind, "client": problem.key.name}
        return replace(
            problem,
            check="datastore",
            key=store,
            text=text,
            explains=frozenset({problem.key}),
            inferred=True,
            values=values,
        )
    checks = (check for regex, check in _CHECK_OF_TEXT.items() if re.search(regex, words.text))
    check = _CHECK_OF_KIND.get(words.kind) or next(checks, problem.check)
    return replace(quoted, check=check, inferred=False) if check != problem.check else quoted


def _datastore_of(cluster: Cluster, client: Key, words: LastWords) -> Key | None:
    """Return the datastore that a client's error is from: one that it calls, or the newest."""

    def is_one(key: Key) -> bool:
        names = (
            key.name,
            *(c.image.rpartition("/")[2].partition(":")[0] for c in cluster.containers(key)[:1]),
        )
        return any(
            (found := product_named(name)) and found.name == words.datastore for name in names
        )

    def merit(key: Key) -> tuple[bool, bool, float]:
        started = max((pod.created or 0 for pod in cluster.pods.get(key, ())), default=0)
        return key in cluster.callees.get(client, ()), key.name in words.text, started

    stores = (key for key in cluster.keys if key != client and key.namespace == client.namespace)
    return max(filter(is_one, stores), key=merit, default=None)
