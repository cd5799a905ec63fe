"""Sends an exposition by remote write, which unlike OpenMetrics carries every kind of series."""

import math
import struct
import time
from collections import Counter

import requests

_SCHEMA = 2  # each bucket of a native histogram is 2^(1/4) times the one before


def write(url, exposition):
    series = [
        _labels(name, labels) + b"".join(map(_sample, times.tolist(), values.tolist()))
        for name, labels, times, values in exposition.series
    ]
    series += [
        _labels(name, labels) + b"".join(_histograms(exposition, per_second, seconds))
        for name, labels, per_second, seconds in exposition.histograms
    ]
    body = b"".join(_message(1, one) for one in series)
    # A snappy block may be one literal.
    packed = _varint(len(body)) + b"\xfc" + struct.pack("<I", len(body) - 1) + body
    headers = {"Content-Encoding": "snappy", "Content-Type": "application/x-protobuf"}
    answer = requests.post(f"{url}/api/v1/write", packed, headers=headers, timeout=120)
    if answer.status_code == 404:  # Cortex has another path
        answer = requests.post(f"{url}/api/v1/push", packed, headers=headers, timeout=120)
    assert answer.ok, answer.text


def await_indexing(url, last):
    """Wait until the samples can be queried. VictoriaMetrics shows them only after a flush."""
    name, _, times, _ = last.series[-1]
    for _ in range(100):
        requests.get(f"{url}/internal/force_flush", timeout=60)
        params = {"query": f'{{__name__="{name}"}}', "time": times[-1], "nocache": 1}
        if requests.get(f"{url}/api/v1/query", params, timeout=60).json()["data"]["result"]:
            return
        time.sleep(0.2)
    raise AssertionError("the samples never showed")


def _labels(name, labels):
    pairs = sorted({"__name__": name, **labels}.items())
    return b"".join(
        _message(1, _message(1, k.encode()) + _message(2, v.encode())) for k, v in pairs
    )


def _sample(seconds, value):
    return _message(2, b"\x09" + struct.pack("<d", value) + _number(2, round(seconds * 1000)))


def _histograms(exposition, per_second, durations):
    indexes = [math.ceil(math.log2(seconds) * 2**_SCHEMA) for seconds in durations]
    layout, counts, total = range(min(indexes), max(indexes) + 1), Counter(), 0.0
    for moment, index, seconds in zip(exposition.times, indexes, durations, strict=True):
        counts[index] += round(per_second * exposition.step)
        total += per_second * exposition.step * seconds
        deltas = b"".join(_varint(_zigzag(counts[n] - counts[n - 1])) for n in layout)
        fields = [
            _number(1, counts.total()),
            b"\x19" + struct.pack("<d", total),
            _number(4, _zigzag(_SCHEMA)),
            _number(6, 0),
            _message(11, _number(1, _zigzag(layout.start)) + _number(2, len(layout))),
            _message(12, deltas),
            _number(15, round(moment * 1000)),
        ]
        yield _message(4, b"".join(fields))


def _message(field, body):
    return _varint(field << 3 | 2) + _varint(len(body)) + body


def _number(field, value):
    return _varint(field << 3) + _varint(value)


def _zigzag(value):
    return value * 2 if value >= 0 else -value * 2 - 1


def _varint(value):
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])
