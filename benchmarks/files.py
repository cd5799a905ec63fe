"""Wall time and peak memory of `opsagent investigate --from` on 1,000,000 lines of each kind."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

LINES, MAX_SECONDS, MAX_MEGABYTES = 1_000_000, 10, 300
# Allowed growth at ten times the lines. Time is CPU time, which other work disturbs least.
MAX_TIME_GROWTH, MAX_MEMORY_GROWTH = 12, 1.25
START, SECONDS = 1_770_720_000, 7200
SERVICES = ["checkout", *(f"service-{letter}" for letter in "abcdefghi")]
ROUTINE_LINES = (
    "GET /api/orders/{} completed with status 200 in 12 ms for customer in region eu-west",
    "cache lookup for key session:{} took 2 ms and found an entry that is still fresh",
    "published event order.updated with id {} to topic orders, partition 4",
)


def events(lines: int) -> Iterator[tuple[float, str, str, str]]:
    """Yield steady warnings in all services, and errors in checkout for the last quarter."""
    rng = random.Random(1)
    for index in range(lines):
        service, draw = SERVICES[index % len(SERVICES)], rng.random()
        if service == "checkout" and index > 0.75 * lines and draw < 0.6:
            level, text = "ERROR", "connection to payments refused for order {}"
        elif draw < 0.03:
            level, text = "WARN", "slow query took {} ms"
        else:
            level, text = "INFO", ROUTINE_LINES[index % len(ROUTINE_LINES)]
        yield START + index * SECONDS / lines, service, level, text.format(int(draw * 1e8))


def iso(instant: float) -> str:
    return datetime.fromtimestamp(instant, UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def exported(lines: int) -> Iterator[str]:
    for at, service, level, text in events(lines):
        yield f'{{"time": {at:.4f}, "service": "{service}", "line": "{level} {text}"}}\n'


def kubectl(lines: int) -> Iterator[str]:
    for at, service, level, text in events(lines):
        yield f"[pod/{service}-7d9f8b6c4-x2x9q/app] {iso(at)} {level} {text}\n"


def plain(lines: int) -> Iterator[str]:
    for at, _, level, text in events(lines):
        yield f"{iso(at)[:23].replace('T', ' ')} {level} [main] shop.Handler - {text}\n"


def json_logs(lines: int) -> Iterator[str]:
    for at, service, level, text in events(lines):
        yield f'{{"ts":"{iso(at)}","level":"{level.lower()}","app":"{service}","msg":"{text}"}}\n'


def logfmt(lines: int) -> Iterator[str]:
    for at, service, level, text in events(lines):
        yield f'ts={iso(at)} level={level.lower()} service={service} msg="{text}"\n'


def loki_answer(lines: int) -> Iterator[str]:
    yield '{"status":"success","data":{"resultType":"streams","result":['
    yield '{"stream":{"app":"checkout"},"values":['
    for index, (at, _, level, text) in enumerate(events(lines)):
        yield f'{"," if index else ""}["{at * 1e9:.0f}","{level} {text}"]'
    yield "]}]}}"


def lower_case(lines: int) -> Iterator[str]:
    for at, service, level, text in events(lines):
        yield f"{service}  | {iso(at)} {level.lower()} {text}\n"


def time_in_the_middle(lines: int) -> Iterator[str]:
    for at, _, level, text in events(lines):
        yield f"{level:5} [worker-2] {iso(at)[:23].replace('T', ' ')} Store.java:88 - {text}\n"


def syslog(lines: int) -> Iterator[str]:
    for at, service, level, text in events(lines):
        clock = time.strftime("%b %d %H:%M:%S", time.gmtime(at))
        yield f"{clock} node-1 {service}[812]: {level} {text}\n"


def access_log(lines: int) -> Iterator[str]:
    for index, (at, _, level, _) in enumerate(events(lines)):
        clock = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(at))
        outcome = f'{502 if level == "ERROR" else 200} 512 "-" "curl/8.5" 0.0{10 + index % 89}'
        yield f'192.0.2.{index % 200} - - [{clock}] "GET /api/orders/{index} HTTP/1.1" {outcome}\n'


def nested_json(lines: int) -> Iterator[str]:
    for at, service, level, text in events(lines):
        pod = f'{{"namespace":"shop","pod":{{"name":"{service}-7d9f8b6c4-x2x9q"}}}}'
        yield f'{{"@timestamp":"{iso(at)}","message":"{level} {text}","kubernetes":{pod}}}\n'


def json_export(lines: int) -> Iterator[str]:
    yield '{"events": ['
    for index, (at, service, level, text) in enumerate(events(lines)):
        fields = f'"timestamp": {at * 1000:.0f}, "message": "{level} {text}"'
        yield f'{"," if index else ""}\n{{"logStreamName": "ecs/{service}/a1", {fields}}}'
    yield "]}"


def csv_logs(lines: int) -> Iterator[str]:
    yield "Date,Service,Message\n"
    for at, service, level, text in events(lines):
        yield f'{iso(at)},{service},"{level} {text}"\n'


def metrics(lines: int) -> Iterator[str]:
    yield "time,service,metric,value\n"
    rng = random.Random(1)
    for index in range(lines):
        step, series = divmod(index, 100)
        faulty = series % 10 == 0 and index > 0.75 * lines
        value = rng.gauss(2 if faulty else 0.2, 0.01)
        name = f"latency_p9{series // 10}_seconds"
        yield f"{START + step},{SERVICES[series % 10]},{name},{value:.4f}\n"


KINDS: dict[str, Callable[[int], Iterator[str]]] = {
    kind.__name__: kind
    for kind in (
        *(plain, kubectl, lower_case, time_in_the_middle, syslog, access_log, logfmt, json_logs),
        *(nested_json, exported, json_export, loki_answer, csv_logs, metrics),
    )
}


class FileRun(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(kind: str, lines: int) -> FileRun:
    with tempfile.TemporaryDirectory() as home:
        data, report = Path(home, "checkout.txt"), Path(home, "report.json")
        with data.open("w") as file:
            file.writelines(KINDS[kind](lines))
        command = [sys.executable, "-m", "opsagent", "investigate", "what broke?", "--no-model"]
        command += ["--from", str(data), "--tz", "UTC", "--format", "json", "--output", str(report)]
        env = os.environ | {"OPSAGENT_HOME": home}
        started = time.perf_counter()
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=home, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        result = {} if status else json.loads(report.read_text())
    blamed = [suspect["service"] for suspect in result.get("suspects", ())]
    # The errors name payments, which may therefore be blamed before checkout.
    if "checkout" not in blamed[:2] or result["degraded"]:
        sys.exit(f"{kind}: the run failed, or missed the incident")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return FileRun(seconds, usage.ru_utime + usage.ru_stime, megabytes)


def print_run(kind: str, lines: int, run: FileRun, passed: bool) -> bool:
    print(
        f"{kind:19}{lines:11,} lines {run.seconds:5.1f} s (CPU {run.cpu_seconds:.1f})  "
        f"peak {run.megabytes:.0f} MB  {'ok' if passed else 'OVER BUDGET'}",
        flush=True,
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=KINDS, action="append", help="one kind; repeatable")
    parser.add_argument("--ten-times", action="store_true", help="also 10,000,000 lines (3 GB)")
    options, missed = parser.parse_args(), False
    for kind in options.only or KINDS:
        once = measure(kind, LINES)
        within = once.seconds <= MAX_SECONDS and once.megabytes <= MAX_MEGABYTES
        missed |= not print_run(kind, LINES, once, within)
        if options.ten_times:
            large = measure(kind, 10 * LINES)
            linear = large.cpu_seconds <= once.cpu_seconds * MAX_TIME_GROWTH
            flat = large.megabytes <= once.megabytes * MAX_MEMORY_GROWTH
            missed |= not print_run(kind, 10 * LINES, large, linear and flat)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
