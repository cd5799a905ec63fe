"""How much input is too much. Each limit is checked as soon as it can be."""

import re
from itertools import accumulate

from opsagent.errors import UsageError

MAX_LINE_CHARACTERS = 1_000_000
MAX_NESTING = 100
MAX_BYTES = 10_000_000_000
# Real logs shrink some 5 to 50 times. The ratio is not held against a small file.
MAX_PACKING, ALWAYS_UNPACKED_BYTES = 200, 16_000_000
MAX_SERIES = 100_000

_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]++')


class LimitError(UsageError):
    """Never a reason to skip a line and go on."""


def check_size(name: str, unpacked: int, packed: int) -> None:
    if unpacked > MAX_BYTES:
        raise LimitError(
            f"{name} holds over {MAX_BYTES // 10**9} GB.", "Cut it to the hours that matter."
        )
    if unpacked > max(ALWAYS_UNPACKED_BYTES, MAX_PACKING * packed):
        raise LimitError(
            f"{name} unpacks to over {MAX_PACKING} times its size.",
            "If that is as it should be, unpack it first.",
        )


def check_nesting(json_text: str, name: str, line_number: int) -> None:
    if json_text.count("[") + json_text.count("{") <= MAX_NESTING:
        return
    steps = (1 if bracket in "[{" else -1 for bracket in _NOT_A_BRACKET.sub("", json_text))
    if any(depth > MAX_NESTING for depth in accumulate(steps)):
        raise LimitError(
            f"{name}, line {line_number}: JSON nested over {MAX_NESTING} levels deep.",
            "Remove that record.",
        )


def check_series(count: int, name: str) -> None:
    if count > MAX_SERIES:
        raise LimitError(
            f"{name} brings the files to over {MAX_SERIES:,} series or log streams.",
            "Export fewer services, or sum away labels such as ids.",
        )
