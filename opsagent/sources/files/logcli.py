"""What logcli says on standard error, which people save along with its output."""

import re

# Its group holds the labels that it leaves off the lines.
CHATTER = re.compile(
    r"[\d/]{10} [\d:]{8} (?:https?://\S+/loki/api/|Common labels: (\{.*\})$|Ignoring labels)"
    r"|(?:Ingester|Querier|Cache|Summary|Index)\.[\w.]++ \t"  # --stats
)
_PREAMBLE = re.compile(rf"(?:(?:{CHATTER.pattern}).*+\n)*+", re.MULTILINE)


def preamble_length(text: str) -> int:
    """What comes before the JSON of a metric query."""
    return found.end() if (found := _PREAMBLE.match(text)) else 0
