"""How long to wait before asking a server again."""

import random
import re
import time
from datetime import UTC


def asked_wait(retry_after: str) -> float | None:
    """A Retry-After header, which holds seconds or a date, as seconds from now."""
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    from email.utils import parsedate_to_datetime

    try:
        moment = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())


def backoff(retries: int, first: float, asked: float | None) -> float:
    """Never less than was asked, and jittered so that parallel callers come back apart."""
    longest = first * 2.0**retries
    return (longest / 2 if asked is None else asked) + random.uniform(0, longest / 2)
