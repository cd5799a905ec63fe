"""One spelling for each id, whichever way a format writes it."""

import re
from base64 import b64decode
from zlib import crc32

_HEX = re.compile(r"[0-9a-fA-F]{1,32}")
_BASE64 = re.compile(r"[\w+/-]{11}=?|[\w+/-]{22}(?:==)?", re.ASCII)


def canonical(written: object) -> str:
    """16 or 32 hex digits, as Jaeger prints them. Empty for none, which is also spelled 0."""
    text = str(written) if isinstance(written, (str, int)) else ""
    if not _HEX.fullmatch(text):
        if not _BASE64.fullmatch(text):
            return text
        text = b64decode(text + "==", altchars=b"-_").hex()
    digits = text.lstrip("0").lower()
    return digits and digits.zfill(16 if len(digits) <= 16 else 32)


def is_hex(text: str) -> bool:
    return bool(_HEX.fullmatch(text))


def lot(text: str) -> float:
    """From 0 to 1, as if drawn at random, but the same in every run."""
    # The multiplication scatters ids that count up, which a checksum alone leaves in a pattern.
    return crc32(text.encode(errors="replace")) * 0x9E3779B1 % 2**32 / 2**32
