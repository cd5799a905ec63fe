"""The log lines of a world's pods: routine lines, harmless errors, and those of the fault."""

import json
import random
import time
from collections.abc import Iterator
from typing import NamedTuple

from stack.world import FAULT_SECONDS, StackService, StackWorld

Line = tuple[float, str]
Stream = tuple[dict[str, str], list[Line]]


class LogTemplate(NamedTuple):
    level: str
    logger: str
    text: str
    trace: tuple[str, ...] = ()


# Each with its share of the lines, in percent.
_ROUTINE = {
    LogTemplate("INFO", "AccessLog", "GET /api/{subject}/{id} 200 in {ms} ms"): 55,
    LogTemplate("INFO", "AccessLog", "POST /api/{subject} 201 in {ms} ms"): 15,
    LogTemplate("INFO", "Repository", "Loaded {subject} {id} from the cache"): 15,
    LogTemplate("INFO", "Publisher", "Published {subject}.updated at offset {id}"): 10,
    LogTemplate("INFO", "BatchJob", "Batch {id} finished with {ms} items and 0 errors"): 4,
    LogTemplate("WARN", "Versions", "Client {id} called a deprecated endpoint"): 0.4,
    LogTemplate("WARN", "Cache", "Cache entry {id} was stale, reloaded in {ms} ms"): 0.3,
    LogTemplate("ERROR", "Validation", "Rejected request {id}: invalid postcode"): 0.2,
    LogTemplate("ERROR", "Mailer", "Could not send receipt {id}: mailbox unknown"): 0.1,
}
_POOL_TIMEOUT = LogTemplate(
    "ERROR",
    "ErrorHandler",
    "Request {id} failed: could not get a JDBC connection",
    (
        "java.sql.SQLTransientConnectionException: HikariPool-1 - Connection is not available, "
        "request timed out after 3000ms.",
        "\tat com.zaxxer.hikari.pool.HikariPool.createTimeoutException(HikariPool.java:696)",
        "\tat com.zaxxer.hikari.pool.HikariPool.getConnection(HikariPool.java:181)",
        "\tat com.zaxxer.hikari.HikariDataSource.getConnection(HikariDataSource.java:128)",
        "\tat com.example.Repository.find(Repository.java:58)",
        "\tat com.example.Controller.get(Controller.java:41)",
        "\tat java.base/java.lang.Thread.run(Thread.java:840)",
    ),
)
_TIMEOUTS_PER_POD = 600
_SLOW_CALLS_PER_POD = 100


def streams(world: StackWorld) -> Iterator[Stream]:
    """Yield one stream for each pod. Together they hold exactly the wanted number of lines."""
    rng = random.Random(world.seed)
    pods = [(service, pod) for service in world.services for pod in service.pods]
    faults = [_fault_lines(world, service, rng) for service, _ in pods]
    each, extra = divmod(world.size.log_lines - sum(map(len, faults)), len(pods))
    for number, ((service, pod), lines) in enumerate(zip(pods, faults, strict=True)):
        count = each + (number < extra)
        for message in rng.choices(list(_ROUTINE), list(_ROUTINE.values()), k=count):
            instant = rng.uniform(world.baseline_start + 1, world.end - 1)
            lines += _format_lines(service, message, instant, rng)
        yield {"app": service.name, "namespace": service.namespace, "pod": pod.name}, sorted(lines)


def _fault_lines(world: StackWorld, service: StackService, rng: random.Random) -> list[Line]:
    if service is world.faulty:
        message, count = _POOL_TIMEOUT, _TIMEOUTS_PER_POD
    elif any(service is caller for caller in world.faulty.callers):
        text = f"Slow call to {world.faulty.name} for request {{id}}: 2{{ms:03}} ms"
        message, count = LogTemplate("WARN", "HttpClient", text), _SLOW_CALLS_PER_POD
    else:
        return []
    instants = [world.onset + rng.uniform(20, FAULT_SECONDS - 20) for _ in range(count)]
    return [line for instant in instants for line in _format_lines(service, message, instant, rng)]


def _format_lines(
    service: StackService, message: LogTemplate, at: float, rng: random.Random
) -> list[Line]:
    bits = rng.getrandbits(64)
    text = message.text.format(subject=service.subject, id=bits % 999_983, ms=3 + bits % 197)
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at)) + f".{int(at % 1 * 1000):03}Z"
    logger, trace_id = f"com.example.{service.subject}.{message.logger}", f"{bits:016x}"
    if service.log_layout == "logback":
        thread = f"http-nio-8080-exec-{1 + bits % 20}"
        first = f"{stamp} {message.level:>5} 1 --- [{thread}] [{trace_id}] {logger} : {text}"
        # A collector with no multi-line stage ships each line of a trace by itself.
        return [(at + n * 1e-5, line) for n, line in enumerate((first, *message.trace))]
    trace = json.dumps("\n".join(message.trace)) if message.trace else ""
    if service.log_layout == "json":
        line = (
            f'{{"@timestamp":"{stamp}","level":"{message.level}","logger_name":"{logger}",'
            f'"message":"{text}","trace_id":"{trace_id}"'
        )
        return [(at, line + (f',"stack_trace":{trace}}}' if trace else "}"))]
    level = message.level.lower()
    line = f'ts={stamp} level={level} logger={logger} msg="{text}" trace_id={trace_id}'
    return [(at, line + (f" stacktrace={trace}" if trace else ""))]
