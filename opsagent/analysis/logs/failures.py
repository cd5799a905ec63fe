"""Whether a line speaks of failure, at any level or none."""

import re

_CHINESE = ("失败", "错误", "异常", "超时", "拒绝")

# A line of the kind `failure` holds one of these. They are only a sieve, of plain text, because
# a pattern that is not anchored takes Loki twenty times as long.
HINTS = (
    # Levels, as words and as numbers
    *("ERR", "rror", " err ", " err:", "err=", '"err"', "[err", "=err", "<err", "|err", "\terr"),
    *("WARN", "warn", "Warn", "WRN", "FATAL", "atal", "FTL", "CRIT", "crit", "Crit", "PANIC"),
    *("panic", "Panic", "EMERG", "emerg", "ALERT", "alert", "SEVERE", "severe"),
    *(f'evel":{space}{digit}' for space in ("", " ") for digit in "456"),
    *(f"{letter}{digit}" for letter in "EFW" for digit in "01"),  # klog's, before the month
    # Exceptions
    *("xception", "EXCEPTION", "Caused by", "Traceback"),
    # Words
    *("fail", "Fail", "FAIL", "efused", "REFUSED", "enied", "DENIED", "ejected", "imed out"),
    *("imeout", "TIMEOUT", "TIMEDOUT", "eadline", "DEADLINE", "vailable", "UNAVAILABLE"),
    *("nreachable", "nable to", "annot", "ould not", "ouldn't", "an't", "eset by", "roken pipe"),
    *("o route", "o such host", "ut of memory", "o space", "oo many", "xhausted", "eadlock"),
    *("borted", "crash", "Crash", "illed", "egfault", "orrupt", "nauthorized", "orbidden"),
    *("ECONN", "EPIPE", "UNREACH", "xpired", "x509", "xceeded", "ost conn", "onnection lost"),
    *("iving up", "ave up", "nvalid", "eclined", '"success":false', "success=false", "=Internal"),
    *("ENOSPC", "ENOTFOUND", "isk full", "isk is full"),
    *_CHINESE,
    # Statuses
    *('" 5', "s=50", "e=50", 's":50', 'e":50', 's": 50', 'e": 50', 's":"50', 'e":"50'),
    *(" 500 ", " 502 ", " 503 ", " 504 "),
)

_SPEAKS = re.compile(
    r"""
    (?i:(?<![a-z])(?:
        refused | denied | rejected | timed\ out | deadline.?exceeded | unavailable | unreachable
      | not?\ (?:[a-z]+\ )?available | unable\ to | cannot | could\ ?n.t | can't | reset\ by
      | broken\ pipe | no\ route | no\ such\ host | out\ of\ memory | no\ space | too\ many
      | exhausted | deadlock | aborted | crash | killed | segfault | corrupt | unauthorized
      | forbidden | (?:certificate|cert|license|licence)\ (?:has\ |is\ )?expired | x509: | invalid\b
      | (?:timeout|limit|quota)\ (?:\w+\ ){0,2}exceeded | lost\ conn | connection\ lost | declined
      | (?:giving|gave)\ up | success"?[=:]\ ?false | code=(?:internal|unknown|dataloss)
        # Not where it names a count or a setting, as in errors=0, "error":null or timeout=30.
      | (?:err(?:ors?)?|fail(?:s|ed|ing|ures?)?|exceptions?|fatal|panic(?:ked)?)\b
        (?!(?:=|":\ ?|:\ (?=0\b(?![.\w])(?:$|[,;)]|\ \w+:)))(?:0\b|<?nil|null|none|false|""|\ |$))
      | (?<!with\ )(?<!with\ a\ )timeout\b
        (?!=|":|:?\ (?:is|set\ to)\ \d|:?\ \d[\w.]*(?:\ m?s|\ seconds)?(?:[.)]?$|[,;]?\ \w+[:=]))
    ))
    | [a-z](?:Error|Exception)\b | REFUSED | TIMEDOUT | \bE(?:CONN[A-Z]+|PIPE|NOSPC|NOTFOUND)\b
      # A status, unless a unit or a plural shows it to be an amount.
    | (?:^|[\ =:"])(?<!\d:)(?<!id=)5(?:0[0234]|(?<="\ 5)\d\d)
      (?:$|[",}]|\ (?![a-z]+s\b|[kKM]?B\b|of\b))
    """
    f"| {' | '.join(_CHINESE)}",
    re.VERBOSE | re.ASCII,
)
# "No errors", "failed 0" and a path such as /error tell of none.
_HARMLESS = re.compile(
    r"(?i)\b(?:no|0|zero|without(?: any)?) (?:\w+ )?(?:err|fail|exception)\w*|(?<![\w:/])/[\w/.-]+"
    r"|\b(?:errors?|fail(?:ed|ures?))(?: rate| count)?:? 0(?:\.0+)?%?(?![\w.])"
)
_MAX_CHARACTERS = 2000


def speaks_of_failure(message: str) -> bool:
    """By its words or its status."""
    return bool(_SPEAKS.search(_HARMLESS.sub("", message[:_MAX_CHARACTERS])))
