"""Finds secrets by their place in an address, a command, a SQL statement or a table."""

import re
from collections.abc import Iterator

from opsagent.masking.looks import TextSpan, emails, finder
from opsagent.masking.names import Secrecy, holds_secret, secrecy_of
from opsagent.masking.phrases import is_passphrase
from opsagent.masking.randomness import is_opaque

# A password may hold `@` or `/`; but `host:8080/a@b` is a port and a path.
_LOGINS = (
    finder(r"""://([^\s/:"'?#]*+:(?!\d++[/?,])[^\s"@]{0,200}+(?>(?:@[^\s"@/?,]*+(?=@))*))@"""),
    finder(r"""://([^\s/:"'?#@,]++)@(?=[\w.-]++(?![:@][^\s/]{0,200}@))"""),  # a token alone
    finder(r"(?<![\w.-])[\w.-]++:(\S{1,200})@(?:tcp|unix)\("),  # Go's MySQL driver
    # With no scheme, `ann:x@db:5432` may also be a thread's name, so a plain word stays.
    finder(
        r"(?<![\w.-])[\w.-]++:(?!/)([^\s:@]{1,200}+)@(?!sha)[a-z][\w.-]*+:\d{2,5}\b",
        lambda password: is_opaque(password, 7),
    ),
    finder(r"(?:\boracle:\w++:|\b(?:sqlplus|expdp|impdp|rman) (?:[-\w]++ ){0,3})\w++/(\S{1,200})@"),
)
_LOGIN_END = re.compile(r"[:/][^\s@]{0,400}+@")  # far quicker than they are
_HOOK_ADDRESS = re.compile(r"hook(?<![a-z]{4}hook)[\w.-]{0,100}+((?>(?:/[\w@=:-]++)+))", re.ASCII)
_HOOK_SECRET = re.compile(r"(?>(?:/[a-z_-]++\d?(?![^/]))*)/(.{12,})")
_URL_START = re.compile(r"""(?:https?://[^\s"']*|(?<![\w/.]))$""")

_ARGUMENT = r"""(?:\\*+"[^"\n]++"?|'[^'\n]++'?|[^\s"'`]++)"""
# A command may be written out, or be the list that a program printed.
_BETWEEN = r"""(?:[ \t]++|\\*+["'], ?\\*+["'])"""
_VALUE = rf"""(?>{_BETWEEN}?)(?!-)({_ARGUMENT})"""
_LOGIN = rf"""(?P<quote>\\*+["'])?[^\s:%"']*+[:%]((?(quote)[^"'\n]++|{_ARGUMENT}))"""
# One letter says nothing by itself, so these are the programs in which it takes a secret.
_SHORT_OPTIONS = {
    "curl": rf"(?:-[A-Za-z]{{0,8}}u|--(?:proxy-)?user=?){_BETWEEN}?{_LOGIN}",
    "smbclient": rf"-U{_BETWEEN}?{_LOGIN}",
    "mysql mariadb": rf"-p({_ARGUMENT})",
    "redis valkey": f"-a{_VALUE}",
    "sshpass mongo login": rf"-p(?! ?\d{{1,5}}(?![\w/+!@#])){_VALUE}",
    "sqlcmd mosquitto ipmitool zip": f"-P{_VALUE}",
    "ldap": f"-w{_VALUE}",
    "snmp": rf"-[cAX](?=\s){_VALUE}",
    "openssl": rf"-[kK](?=\s){_VALUE}",
    "influx": rf"-t(?=\s){_VALUE}",
}
PROGRAMS = tuple(" ".join(_SHORT_OPTIONS).split())
_PROGRAM = re.compile(rf"(?<![a-z])(?:un)?({'|'.join(PROGRAMS)})[\w-]{{0,10}}+(?=[ \"'\\])")
_OPTION_OF = {
    program: finder(rf"""(?<=[ \t"']){option}""")
    for programs, option in _SHORT_OPTIONS.items()
    for program in programs.split()
}
_END_OF_COMMAND = re.compile(r"(?<!\\)\n| \| | && ")
_MAX_COMMAND_LENGTH = 2000

_SQL_LIST = r"\(((?>(?:'[^']{0,500}+'|[^()']|\(\)){1,500}))\)"
_COLUMNS_AND_VALUES = re.compile(rf"\(([\w\"`, ]{{1,500}}+)\)(?:=|\s++(?i:values) ?){_SQL_LIST}")
_SQL_ITEM = re.compile(r" *+(?:'((?>(?:[^']|'')*))'|([^,]*+))(?:,|$)")

_TABLE_ROW = re.compile(r"^[^|\n]*+\|.*+", re.MULTILINE)
_TABLE_RULE = re.compile(r"[ \t|:+]*+[-=]++[-= \t|:+]*+")
_CELL = re.compile(r"(?>(?:\\\||[^|\n])+)|(?<=\|)(?=\|)")
_REMARK = re.compile(r"\([^()]*+\)")
_MAX_LABEL_WORDS = 4


def logins_and_emails(text: str) -> list[TextSpan]:
    """Find URL credentials and emails. `password@host` is no email, so the host is kept."""
    logins = [span for find in _LOGINS for span in find(text)] if _LOGIN_END.search(text) else []
    hosts = {end for _, end in logins}
    return logins + [span for span in emails(text) if text.find("@", *span) not in hosts]


def webhook_paths(text: str) -> Iterator[TextSpan]:
    """Find the part of a webhook's address that is no word: whoever has it can post."""
    for address in _HOOK_ADDRESS.finditer(text):
        before = text[max(0, address.start() - 200) : address.start()]
        secret = _HOOK_SECRET.fullmatch(text, *address.span(1))
        if secret and _URL_START.search(before) and not secret[1].isdigit():
            yield secret.span(1)


# OAuth and Azure put a credential in a parameter whose name is harmless elsewhere.
query_secrets = finder(
    r"""(?:[?&]|&amp;|\\u0026)(?:(?i:code|ticket|sig)|appid|APPID)=([^\s&"'\\,;<>)]++)""",
    lambda value: is_opaque(value, 8),
)
# Any program's `-u ann -p x`; but `-p` may also take a port or a priority.
login_options = finder(
    r"""(?<!\S)-[uU] ?[\w.@-]++ -[pP] ["']?([^\s"']++)""", lambda value: is_opaque(value, 7)
)
piped_passwords = finder(
    rf"\b(?:echo|printf) (?:-n )?({_ARGUMENT}) \| [^\n|]{{0,200}}?(?:--password-stdin|chpasswd)"
)
# These commands take a secret with no option before it.
positional_secrets = finder(
    r"(?:\bvault (?:login|(?:operator )?unseal)|\bhtpasswd -\w*b\w* \S++ \S++"
    r"|\bAUTH (?!(?:to|for|on|at|from|failed|error) )[a-z]\w*+"
    r"""|\brabbitmqctl (?:add_user|change_password|authenticate_user) \S++) """
    r"""["']?(?!-)([^\s"'`]++)""",
    lambda value: is_opaque(value, 7),
)
sql_keys = finder(r"(?i)(?:sym|aes)_(?:en|de)crypt\([^,\n]{1,200}+, ?'([^'\n]++)'")
login_pairs = finder(
    r"(?i:login|credentials?|creds)[*_]*+:[*_]*+ `?[\w.@\[\]-]++`? / `?([^\s`]++)",
    lambda value: is_opaque(value, 6),
)
pgpass_lines = finder(r"(?m)^\s*+[\w.*-]++:(?:[56]432|5433):[\w*-]++:[\w*-]++:(\S++)$")
bot_tokens = finder(r"/bot\d{5,}+:([\w-]++)")
sql_passwords = finder(
    r"(?i)\bidentified (?:with \w++ )?(?:by|as) (?:password |values )?"
    r"""(?:\\*+(["'])|(?-i:(?<=BY ))(?!RANDOM))((?(1)[^"'\n]++(?<!\\)|[^\s;"']++))"""
)


def option_values(text: str) -> Iterator[TextSpan]:
    """Find the passwords that well-known clients take after a one-letter option."""
    searched: dict[str, int] = {}
    for program in _PROGRAM.finditer(text):
        start, limit = program.end(), program.end() + _MAX_COMMAND_LENGTH
        if start < searched.get(program[1], 0):
            continue
        stop = _END_OF_COMMAND.search(text, start, limit)
        searched[program[1]] = end = stop.start() if stop else limit
        for first, last in _OPTION_OF[program[1]](text[start:end]):
            yield start + first, start + last


def sql_columns(text: str) -> Iterator[TextSpan]:
    """Find the values of secret columns, in an INSERT or in `Key (token)=(...) already exists`."""
    for row in _COLUMNS_AND_VALUES.finditer(text):
        items = _SQL_ITEM.finditer(text, *row.span(2))
        for column, item in zip(row[1].split(","), items, strict=False):
            group = item.lastindex or 0
            if not re.fullmatch(r"\?|\$\d+|%s|:\w+", item[group]) and holds_secret(
                column, item[group]
            ):
                yield item.span(group)


def table_cells(text: str) -> Iterator[TextSpan]:
    """Find the cells under a secret heading, and those to the right of a secret label."""
    headings: list[str] = []
    previous_end = -1
    for row in _TABLE_ROW.finditer(text):
        if _TABLE_RULE.fullmatch(row[0]):
            previous_end = row.end()
            continue
        between = text[previous_end : row.start()]
        if between != "\n" and not _TABLE_RULE.fullmatch(between.strip()):
            headings = []
        previous_end = row.end()
        is_heading = not headings and _has_rule_below(row)
        if not (is_heading or headings or row[0].lstrip().startswith("|")):
            continue
        cells = _cells(row)
        values = [text[start:end] for start, end in cells]
        if is_heading:
            headings = list(map(_as_label, values))
            continue
        for at, value in enumerate(values):
            is_under = at < len(headings) and holds_secret(headings[at], value)
            if is_under or (at > 0 and _is_labelled_secret(values[at - 1], value)):
                yield cells[at]


def _has_rule_below(row: re.Match[str]) -> bool:
    rule = _TABLE_RULE.match(row.string, row.end() + 1)
    return rule is not None and row.string[rule.end() : rule.end() + 1] in ("\n", "")


def _cells(row: re.Match[str]) -> list[TextSpan]:
    """Return the span of each cell's text, without the space and the markup around it."""
    start = row.start() + len(row[0]) - len(row[0].lstrip())
    spans = []
    for cell in _CELL.finditer(row.string, start, row.end()):
        first = cell.end() - len(cell[0].lstrip(" \t`*"))
        spans.append((first, first + len(cell[0].strip(" \t`*"))))
    return spans


def _as_label(cell: str) -> str:
    label = _REMARK.sub("", cell[:100])
    return label if len(label.split()) <= _MAX_LABEL_WORDS else ""


def _is_labelled_secret(left: str, value: str) -> bool:
    # Beside `DB_PASSWORD` may stand its description, and beside the service `token` its owner.
    label = _as_label(left)
    is_sure = secrecy_of(label) is Secrecy.PASSWORD or not label.islower()
    if secrecy_of(label) is Secrecy.PASSWORD and is_passphrase(value):
        return True
    return " " not in value and holds_secret(label, value, is_sure=is_sure)
