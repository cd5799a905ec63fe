"""Encodes series for Prometheus's remote-write receiver: protobuf inside a snappy block."""

from collections.abc import Iterable, Iterator

import numpy as np

from stack.metrics import Series
from stack.world import Floats

HEADERS = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
_BODY_BYTES = 4_000_000
# Where the double lies in a sample: after the sample's tag and length, and its own tag.
_VALUE = slice(3, 11)


def bodies(times: Floats, series: Iterable[Series]) -> Iterator[bytes]:
    # All series share their times, so only the values are rewritten for each.
    blanks = (_field(2, b"\x09" + bytes(8) + b"\x10" + _varint(round(t * 1000))) for t in times)
    samples = np.array([list(blank) for blank in blanks], dtype=np.uint8)
    request = bytearray()
    for labels, values in series:
        samples[:, _VALUE] = values.astype("<f8").view(np.uint8).reshape(-1, 8)
        names = b"".join(
            _field(1, _field(1, name.encode()) + _field(2, value.encode()))
            for name, value in sorted(labels.items())
        )
        request += _field(1, names + samples.tobytes())
        if len(request) >= _BODY_BYTES:
            yield _snappy_literal(request)
            request.clear()
    if request:
        yield _snappy_literal(request)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _snappy_literal(data: bytearray) -> bytes:
    """Wrap `data` in a valid snappy block without compressing it."""
    return _varint(len(data)) + b"\xfc" + (len(data) - 1).to_bytes(4, "little") + data
