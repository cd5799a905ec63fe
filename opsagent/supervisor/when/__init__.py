"""Reads the time that someone means, from flags or from a question in English or Chinese.

`scanner` cuts text into tokens by the rules in `digits`, `english*` and `chinese`; `phrases`
keeps those that are times where they stand; `grammar` says what they mean; `wallclock` and
`windows` place that meaning on the time line.
"""

from opsagent.supervisor.when.flags import TimeFlags, read_now
from opsagent.supervisor.when.question import asked_time, without_times
from opsagent.supervisor.when.windows import AskedTime
from opsagent.supervisor.when.zones import read_zone

__all__ = ["AskedTime", "TimeFlags", "asked_time", "read_now", "read_zone", "without_times"]
