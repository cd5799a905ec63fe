"""Finds the application's own code, and the address that failed, in the text of an error."""

import re

_FRAMES = (
    r'\s*File "(?P<file>[^"]++)", line (?P<line>\d++), in (?P<function>\S++)',  # Python
    r"\s*at (?P<function>[\w.$/<>]++)\((?P<file>\w++\.\w++):(?P<line>\d++)\)",  # the JVM
    r"\s*at (?P<function>[\w.<>`]++)\([^)]*+\) in (?P<file>.+):line (?P<line>\d++)",  # .NET
    r"\s*at (?:(?:async )?(?P<function>\S++) \()?(?P<file>\S+?):(?P<line>\d++):\d++\)?$",  # Node
    r"\s++(?P<file>\S+\.go):(?P<line>\d++)(?P<function>)",
)
_LIBRARY = re.compile(
    r"(?:site|dist)-packages|/lib(?:64)?/python|<frozen|<string>|node_modules|\bnode:|\(internal/"
    # Drivers are also installed beside the application, as by pip's --target.
    r"|/(?:pymysql|MySQLdb|psycopg2?|asyncpg|sqlalchemy|pymongo|urllib3|botocore)/"
    r"|/pkg/mod/|/go/src/(?![\w-]+\.\w+/|app)|\bruntime/|/vendor/"
    r"|\bat (?:java|javax|jakarta|jdk|sun|com\.sun|kotlinx?|scala|reactor|feign|okhttp3|redis"
    r"|System|Microsoft|Npgsql|com\.(?:zaxxer|mysql|mongodb|fasterxml|google|rabbitmq)"
    r"|io\.(?:netty|grpc|lettuce|micrometer|opentelemetry|undertow|vertx|quarkus)"
    r"|org\.(?:springframework|apache|hibernate|postgresql|mariadb|eclipse|glassfish|jboss))\b"
)
_MAX_LINE_LENGTH = 400

_HOST = r"(?P<host>[A-Za-z\d][\w.-]{0,100}+|\[[\da-f:]++\])"
_ADDRESSES = (
    rf"\bupstream\w{{0,5}}\"?[=:] ?\"?(?:\w++://)?{_HOST}:(?P<port>\d{{2,5}})\b",
    rf"['\"]{_HOST}['\"](?: \([\w.:]++\))?, (?:port[= ])?(?P<port>\d{{2,5}})\b",
    rf"(?:(?<=://)|(?<=[@ (\"'=/])){_HOST}(?::| port )(?P<port>\d{{2,5}})(?!\w|[.:]\d)",
)
# Words that precede the address of a client, of the service itself, or of a help page.
NO_TARGET = re.compile(
    r"(?i)(?:\b(?:client|caller|remote|referr?er|origin|source|src|listen(?:ing)?|bind(?:ing)?"
    r"|see|visit|docs?|documentation|info(?:rmation)?)(?:[ _.-]?(?:addr(?:ess)?|host|on|at|to))?"
    r"|\b(?:request|connection|call|message|login)s?(?: \w+)? from|\breset by(?: peer)?)\W{0,4}$"
)
SOURCE_FILE = re.compile(r"\.(?:java|kt|scala|go|py|rb|[cm]?[jt]s|cs|php|rs|cc?|cpp|h|exs?)$")
_HOST_OR_IP = re.compile(r"[A-Za-z\[].*|\d+\.\d+\.\d+\.\d+")
# Go writes both ends of a connection, and an access log writes the client before the request.
_CLIENT_END = re.compile(r'(?<!\S)\S{1,60}:\d++->|^.{0,200}?(?="[A-Z]{3,7} /)(?<!request: )')


def application_frame(line: str) -> str:
    """Return a stack frame as `file:line (function)`, or "" unless it is the application's own."""
    if len(line) > _MAX_LINE_LENGTH or _LIBRARY.search(line):
        return ""
    if not (match := next(filter(None, (re.match(form, line) for form in _FRAMES)), None)):
        return ""
    place = "{}:{}".format(re.split(r"[/\\]", match["file"])[-1], match["line"])
    function = (match["function"] or "").rpartition(".")[2]
    return f"{place} ({function})" if function else place


def failed_address(text: str) -> str:
    """Return the `host:port` that an error is about, or ""."""
    text = _CLIENT_END.sub(" ", text)
    matches = (
        match
        for form in _ADDRESSES
        for match in re.finditer(form, text)
        if _HOST_OR_IP.fullmatch(match["host"]) and not SOURCE_FILE.search(match["host"])
        if not NO_TARGET.search(text[max(0, match.start() - 40) : match.start()])
    )
    return next((f"{match['host']}:{match['port']}" for match in matches), "")
