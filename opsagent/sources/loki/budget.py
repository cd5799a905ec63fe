"""Caps the bytes that one run makes Loki scan, so that looking cannot worsen an outage."""

import threading
from collections.abc import Mapping, Sequence

from opsagent.errors import SourceError
from opsagent.util.units import Unit, quantity

# A sweep counts three kinds of line, and then samples and recounts a few services.
_PASSES = 5
# Each query lists the services that are kept, or else those that are skipped.
MAX_LISTED = 60


class Budget:
    def __init__(self, most_bytes: int) -> None:
        self._most, self._spent, self._promised = most_bytes, 0, 0.0
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return quantity(self._most, Unit.BYTES)

    def spend(self, scanned: int) -> None:
        with self._lock:
            self._spent += scanned

    def check(self, source: str) -> None:
        if self._spent >= self._most:
            raise SourceError(
                f"{source} has scanned this run's budget of {self}.",
                "Raise OPSAGENT_LOKI_SCAN_BUDGET, or ask about a shorter window.",
            )

    def has_room_for(self, size: float) -> bool:
        return size <= self._most / _PASSES - self._promised

    def reserve(self, sizes: Mapping[str, float], wanted: Sequence[str]) -> list[str]:
        """The services whose logs fit: all, or else of those wanted, or else the quietest."""
        with self._lock:
            room = self._most / _PASSES - self._promised
            kept = list(sizes)
            if sum(sizes.values()) > room:
                kept = []
                quietest = sorted(sizes, key=lambda name: (sizes[name], name))
                for service in (name for name in wanted or quietest if name in sizes):
                    if sizes[service] <= room:
                        kept.append(service)
                        room -= sizes[service]
            if len(sizes) - len(kept) > MAX_LISTED:
                del kept[MAX_LISTED:]
            self._promised += sum(sizes[service] for service in kept)
            return kept
