"""Layouts of log lines, and a small history of one service in any of them."""
# ruff: noqa: E501 - a sample is easier to read in one piece

import random
from datetime import UTC, datetime

from opsagent.domain.logs import LogLine

# Each is a line, and how it spells info and error. The error's text has no word of failure.
LEVELS = {
    "lower case": ("{iso} {level} {text}", "info", "error"),
    "title case": ("{iso}, {level}      CBS    {text}", "Info", "Error"),
    "after a label": ("{iso} [billing] {level}: {text}", "info", "error"),
    "in colour": ("{iso} \x1b[32m{level}\x1b[39m {text}", "verbose", "crit"),
    "letter": ("{iso}  1702  2395 {level} Store: {text}", "I", "E"),
    "after an aligned column": ("  702  2395 {level} Store: {text}", "I", "E"),
    "letter and date": ("{level}20260317 10:00:00.120000 81 store.cc:4] {text}", "I", "E"),
    "log15": ('t={iso} lvl={level} msg="{text}"', "info", "eror"),
    "postgres json": ('{{"error_severity":"{level}","message":"{text}"}}', "LOG", "ERROR"),
    "insights number": ('{{"severityLevel":{level},"message":"{text}"}}', "1", "3"),
    "letter in brackets": ("[{iso}][worker 1][{level}] {text}", "I", "F"),
    "letter and tag": ("{level}/Store( 812): {text}", "D", "E"),
    "channel": ("[{iso}] production.{level}: {text}", "INFO", "EMERGENCY"),
    "between bars": ("{iso}|web-1|{level}|{text}", "information", "severe"),
    "syslog priority": ("<{level}>{text}", "30", "27"),
    "status field": ('{{"status":"{level}","message":"{text}"}}', "info", "error"),
    "letter field": ('{{"t":{{"$date":"{iso}"}},"s":"{level}","msg":"{text}"}}', "I", "E"),
    "syslog number": ('{{"short_message":"{text}","level":{level}}}', "6", "3"),
    "python number": ('{{"levelno": {level}, "msg": "{text}"}}', "20", "40"),
    "monolog number": ('{{"level":{level},"message":"{text}"}}', "200", "400"),
    "otel number": ('{{"severity_number":{level},"body":"{text}"}}', "9", "17"),
    "object": ('{{"record":{{"level":{{"name":"{level}"}},"message":"{text}"}}}}', "INFO", "ERROR"),
    "logfmt letter": ('sev={level} msg="{text}"', "I", "E"),
    "line in a message": ('{{"message":"{iso} {level} {text}"}}', "INFO", "ERROR"),
    "record in a message": (r'{{"message":"{{\"level\":\"{level}\",\"msg\":\"{text}\"}}"}}', "info", "error"),
}  # fmt: skip

CLF = '192.0.2.7 - - [{clf}] "POST /invoices/{n}?v=2 HTTP/1.1" {status} 51 "-" "curl/8"'
# Each is a line, and the upstream that it names.
REQUESTS = {
    "named seconds": (CLF + " rt={s:.3f} ua=10.0.0.9:80", "10.0.0.9:80"),
    "last column": (CLF + " {s:.3f}", ""),
    "in brackets": (CLF + " [{s:.3f}]", ""),
    "upstream's time": (CLF + " upstream_response_time={s:.3f}", ""),
    "bars": ("{iso}|192.0.2.7|POST|/invoices/{n}|{status}|51|{s:.3f}", ""),
    "morgan in colour": ("\x1b[0mPOST /invoices/{n} \x1b[32m{status}\x1b[0m {ms}.120 ms - 51\x1b[0m", ""),
    "six decimals": (CLF + " {s:.6f}", ""),
    "squid": ("1773741600.134 {ms:6} 192.0.2.7 TCP_MISS/{status} 51 POST http://example.com/invoices/{n} - HIER_NONE/- text/html", ""),
    "kestrel": ("Request finished HTTP/1.1 POST http://example.com/invoices/{n} - {status} 51 text/plain {ms}.1200ms", ""),
    "ingress": (CLF + " 412 {s:.3f} [shop-billing-80] [] 10.0.0.9:80 51 {s:.3f} {status} a1", "10.0.0.9:80"),
    "traefik": (CLF + ' 77 "billing@docker" "http://10.0.0.9:80" {ms}ms', "10.0.0.9:80"),
    "envoy": ('[{iso}] "POST /invoices/{n} HTTP/2" {status} - 0 503 {ms} 2 "-" "curl/8" "a1" "shop" "10.0.0.9:80"', "10.0.0.9:80"),
    "istio": ('[{iso}] "POST /invoices/{n} HTTP/1.1" {status} - via_upstream - "-" 0 91 {ms} 2 "-" "curl/8"', ""),
    "load balancer": ('https {iso} app/lb/50dc 192.0.2.7:4203 10.0.0.9:80 0.000 {s:.3f} 0.001 {status} 200 34 366 "POST https://example.com:443/invoices/{n} HTTP/1.1" "curl/8"', "10.0.0.9:80"),
    "haproxy": ('192.0.2.7:4203 [{clf}] web billing/b1 0/0/1/12/{ms} {status} 404 - - ---- 3/3/0/0/0 0/0 {{a b}} "POST /invoices/{n} HTTP/1.1"', "billing/b1"),
    "gin": ('[GIN] {iso} |\x1b[97;42m {status} \x1b[0m| {go:>12} |  192.0.2.7 | POST     "/invoices/{n}"', ""),
    "morgan": ("POST /invoices/{n} {status} {ms}.120 ms - 51", ""),
    "serilog": ("[10:00:00 INF] HTTP POST /invoices/{n} responded {status} in {ms}.5000 ms", ""),
    "tornado": ("[I 260317 10:00:00 web:2271] {status} POST /invoices/{n} (192.0.2.7) {ms}.12ms", ""),
    "logfmt": ("at=info method=POST path=/invoices/{n} connect=1ms service={ms}ms status={status}", ""),
    "json": ('{{"level":"info","method":"POST","uri":"/invoices/{n}","status":{status},"duration_ms":{ms},"upstream_addr":"10.0.0.9:80"}}', "10.0.0.9:80"),
    "pino": ('{{"level":30,"time":1773741600134,"req":{{"method":"POST","url":"/invoices/{n}"}},"res":{{"statusCode":{status}}},"responseTime":{ms},"msg":"request completed"}}', ""),
    "nginx json": ('{{"request": "POST /invoices/{n} HTTP/1.1", "status": "{status}", "request_time": "{s:.3f}"}}', ""),
}  # fmt: skip


def stamps(time):
    moment = datetime.fromtimestamp(time, UTC)
    return {"iso": f"{moment:%Y-%m-%dT%H:%M:%S}.120Z", "clf": f"{moment:%d/%b/%Y:%H:%M:%S} +0000"}


def with_errors(name, onset, service="billing"):
    """Half an hour of info lines, and ten minutes with 100 errors among them."""
    form, info, error = LEVELS[name]
    lines = [(onset + n, info, f"stored invoice {n}") for n in range(-1800, 600, 10)]
    lines += [(onset + n + 1, error, f"ledger said no to {n}") for n in range(0, 600, 6)]
    return [
        LogLine(time, service, form.format(level=level, text=text, **stamps(time)))
        for time, level, text in sorted(lines)
    ]


def with_requests(form, onset, service="billing", status=200, slowdown=1):
    """A request every three seconds. From the onset, every other one has `status`."""
    rng, lines = random.Random(1), []
    for n, time in enumerate(range(int(onset) - 1800, int(onset) + 600, 3)):
        ms = rng.randint(45, 55) * (slowdown if time >= onset else 1)
        fields = {"status": status if time >= onset and n % 2 else 200, "ms": ms, "s": ms / 1000}
        go = f"{ms}.25ms" if ms < 1000 else f"{ms / 1000}s"
        lines.append(
            LogLine(time + 0.12, service, form.format(n=n, go=go, **fields, **stamps(time)))
        )
    return lines
