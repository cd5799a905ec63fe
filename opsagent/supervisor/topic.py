"""Tells whether a question is about operations.

It is if it has a word of the trade, names a service, or complains that something does not work.
The patterns are compiled on first use, as most questions name a service and need few of them.
"""

import re

from opsagent.analysis.asked_figure import asked_figure

_OPERATIONS = r"""\b(?:
        slow\w* | sluggish | lag\w* | latenc\w+ | delay\w* | p\d{2,3} | perform\w* | hang\w* | hung
      | stuck | stall\w* | frozen? | time[sd]?[ -]?outs? | timing[ ]out | unresponsive | respon\w+
      | errors? | erroring | fail\w* | exceptions? | panic\w* | crash\w* | [45](?:\d\d|xx)s? | bugs?
      | down | outages? | downtime | incidents? | alert\w* | alarms? | paged? | pager\w* | on-?call
      | firing | did[ ]\S+[ ]fire | ^\S+[ ]fired
      | broken? | break\w* | wrong | problems? | issues? | trouble\w* | degrad\w+ | regress\w+
      | flak\w+ | flapping | unstable | dying | died | dead | killed | oom\w* | restart\w* | leak\w*
      | (?:un)?health\w* | status | (?:un)?availab\w+ | (?:un)?reachable | anomal\w+ | weird | odd
      | spik\w+ | surg\w+ | drop\w* | dip | (?:over)?load\w* | traffic | throughput | requests?
      | qps | rps | slo | sla | cpu | memory | heap | gc | disks? | pools? | connect\w+ | queues?
      | backlog | throttl\w+ | saturat\w+ | retr(?:y|ies|ying) | dns | tls | certs? | certificates?
      | network\w* | database | db | cache | kafka | redis | pods? | nodes? | containers?
      | clusters? | \w*services? | servers? | api | endpoints? | backend | frontend | site
      | website | app | system
      | prod | production | staging | deploy\w* | releases? | rollouts? | rollback | smoke | canary
      | logs? | metrics? | investigat\w+ | diagnos\w+ | troubleshoot\w* | debug\w* | triage | rca
      | root[ ]cause | post-?mortem | happen\w* | going[ ]on | changed | working | complain\w*
      | (?:everything|all|we|things|it|anything)[ ](?:\w+[ ])?
        (?:ok|okay|fine|good|right|alright|normal|up|off)
      | ok | okay | check | unusual | abnormal | on[ ]fire | dashboards? | grafana | from=\w+
    )\b
    | 慢|卡|延迟|耗时|超时|错|失败|异常|故障|崩|挂|宕|重启|告警|报警|事故|问题|不可用|健康|正常|状态
    | 流量|请求|负载|内存|磁盘|连接|队列|积压|数据库|缓存|网络|证书|服务|接口|系统|集群|线上|生产
    | 发布|部署|上线|日志|指标|排查|根因|抖动|飙|出了什么|发生了?什么|怎么了|怎么回事"""
_OTHER_TOPICS = (
    r"\b(?:poem|haiku|limerick|joke|song|story|essay|recipe|cook(?!ie)\w*|bake|pizza|weather|movie"
    r"|football|capital[ ]of|translate|homework|horoscope)s?\b"
    r"|\bmy[ ](?:cake|bread|dough|oven|cat|dog|wife|husband|car|bike)\b"
    r"|诗|笑话|天气|菜谱|电影|翻译|首都"
)
_ASKS_FOR_WRITING = r"""
    \b(?:write|compose|tell|sing|give)[ ](?:me[ ]|us[ ])?an?[ ](?:\w+[ ])?
    (?:poem|haiku|limerick|joke|song|story|essay|recipe)\b | 写一?[首篇] | 讲个"""
# With one of these, even a complaint about recipes or movies is about software.
_SOFTWARE = r"""
    \b(?:pages?|uploads?|downloads?|search|feeds?|widgets?|app|api|site|playback|stream\w*|users
      |customers|load\w*|orders?|emails?|results|buttons?|sav\w+|sync\w*)\b | 页面|接口|加载|用户"""

# "Which countries are not using the euro?" asks for a list, and complains of nothing.
_TRIVIA = r"^(?:who|which|what[ ](?!is\b|s\b)\w+)\b(?![^?]*,)"

_NOT = r"""(?:(?:is|are|was|were|do|does|did|has|have|ca|wo|could|would|ai)nt
    |not|cannot|never|no[ ]longer|nobody|no[ ]one|nothing|none)"""
# What software does for people, in any tense. Nobody asks trivia about its not doing so.
_FUNCTION = r"""(?:work|load|open|start|run|sen[dt]|receiv|arriv|deliver|show|appear|display|render
    |sav|sync|updat|refresh|upload|download|process|complet|finish|log[ ]?[io]n|sign[ ]?(?:in|up)
    |pay|buy|book|submit|access|reach|connect|respond|trigger|appl[yi]|print|generat|(?:go|get|got|come)
    [ ](?:out|through|in|the|their|any|my|our))(?:e|s|es|ed|ing)?"""
_COMPLAINT = rf"""\b(?:
    # It is not happening, or has not happened: "emails aren't going out", "why wasn't it sent?".
      {_NOT}[ ](?:(?!an?[ ])[\w-]+[ ]){{0,3}}
        (?:(?!(?:some|any|no|every)?thing|kidding|joking|raining|feeling|asking|talking|bored
           |tired|interested|married|invented|called|considered|named|allowed)\w{{2,}}(?:ing|ed)
          |{_FUNCTION})\b
    # A statement that it does not, or cannot. "I don't know" and "why don't pigs fly?" are none.
    | ^(?!(?:wh[oyae]\w*|which|how|i|im|you|he|she|that|no|please|do|dont|lets)\b)
        (?:[\w-]+[ ]){{1,5}}(?:(?:do|does|did|ca|wo)(?:nt|[ ]?not)|will[ ]not|no[ ]longer)
        [ ](?!like|know|care|matter|mind|think|want|worry)\w
    | (?:nobody|no[ ]one|only[ ]some)[ ](?:\w+[ ])?can | unable[ ]to | ha(?:s|ve)[ ]stopped
    | stopped[ ](?:\w+ing|at) | (?:cant|cannot)[ ](?:\w+[ ])?(?:users|customers|people|we|anyone)
    | (?:not|isnt)[ ]possible | (?:shows?|returns?|does|do|go|goes|going)[ ](?:nothing|nowhere)
    | (?:no|zero)[ ](?:new[ ]|more[ ])?\w+s[ ](?:\w+[ ])?(?:\w+ing|since|today|came|for|in[ ]the)
    # It does something else.
    | (?:is|are|was|were|went|gone|goes|c[ao]mes?[ ]back|looks?|all|gets?|got|getting|being)
        [ ](?:\w+[ ])?(?:missing|empty|blank|stale|late|lost|gone|duplicated|garbled|corrupt\w*
          |rejected|declined|denied|refused|blocked|offline|outdated|out[ ]of[ ](?:date|sync))\b
    | (?:blank|white|empty)[ ](?:pages?|screens?|results?) | (?:logged|kicked|locked)[ ]out
    | (?:charged|billed|sent|arriv\w+|delivered|processed|going[ ]out)[ ](?:\w+[ ])?(?:twice|late)
    | double[ -](?:charg|bill|book)\w+ | duplicate[ ]\w+s | (?:tak\w+|took)[ ](?:forever|ages)
    | (?:hours|minutes)[ ]late | gr[ae]yed[ ]out | dried[ ]up | silently | (?:just|still)[ ]sit\w*
    | keeps?[ ](?:on[ ])?\w+ing | bouncing | spinning | spinner | piling[ ]up
    # There is less of it, or it comes later.
    | (?:fell|fallen|falling|went|gone)[ ](?:to[ ](?:zero|0|nothing)|off|flat) | tank(?:ed|ing)
    | plummet\w+ | flatlin\w+ | halted
    | (?:are|is|running|falling|fell)[ ](?:\w+[ ])?behind(?![ ]the)
    | (?:orders|sales|sign-?ups|payments|conversions?|logins|bookings)[ ](?:\w+[ ]){{0,2}}low\b
    | (?:gets?|got|getting|receiv\w+|sees?)[ ]no[ ]\w | (?:nobodys|no[ ]ones)[ ]\w+ing
    | (?:skipped|missed)[ ](?:an?|its|the)[ ](?:\w+[ ])?(?:run|schedule) | loops[ ]back
    | (?:gives?|shows?|showing|returns?|serv(?:es|ing))[ ](?:old|stale|outdated)\b
    | disappear(?:ed|ing) | vanish(?:ed|ing) | acting[ ]up | misbehaving | hosed | borked | busted
    )
    | [发收打登录连进载用付下传搜查刷示跑起交存步新开]不(?:了|出|到|开|上|进|动|起来)
    | 没有?(?:收到|发出|送达|反应|响应|生效|更新|到账|同步|执行) | 不(?:工作|生效|更新|显示|好使)
    | 无法 | 不能[^说吃] | 看不到 | 白屏 | 空白 | 转圈 | 重复(?:扣|发|下单) | 丢了 | 不见了"""


def is_operational(question: str, names_a_service: bool) -> bool:
    """Whether a question is about running services, and not about poems or the weather."""
    if not _has(_OTHER_TOPICS, question):
        if names_a_service or _has(_OPERATIONS, question) or is_complaint(question):
            return True
        figure = asked_figure(question, lambda word: False)
        return bool(figure and figure.is_of_business)
    if _has(_ASKS_FOR_WRITING, question):
        return False
    if names_a_service:  # there may well be a weather service
        return _has(_OPERATIONS, question) or is_complaint(question)
    return is_complaint(question)


def is_complaint(question: str) -> bool:
    """Whether a question says that something does not work, in any everyday words."""
    if _has(_OTHER_TOPICS, question) and (
        _has(_ASKS_FOR_WRITING, question) or not _has(_SOFTWARE, question)
    ):
        return False
    is_trivia = _has(_TRIVIA, question) and not _has(_SOFTWARE, question)
    return _has(_COMPLAINT, question) and not is_trivia


def _has(pattern: str, question: str) -> bool:
    words = " ".join(question.replace("’", "").replace("'", "").split())
    return bool(re.search(pattern, words, re.VERBOSE | re.IGNORECASE | re.ASCII))
