"""What a server sent, and what kind of failure that is."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

MAX_ERROR_BYTES = 64 * 1024

# Loki, Mimir, Thanos and VictoriaMetrics report some limits with a 5xx, as do gateways to them.
_LIMIT = re.compile(
    r"maximum (number )?of (series|chunks)|max(imum)? (entries|resolution)|err-mimir-max-"
    r"|exceeded (\w+ ){1,2}limit|limit \d+ (violated|exceeded)|exceeds the (\w+ )?limit"
    r"|too many (samples|bytes|chunks|points|series)|query too large|larger than max"
    r"|hit the (max|aggregated)|matching (unique )?timeseries exceeds"
    r"|-search\.max(Samples|Unique|Series|Points|Memory|Response)",
    re.IGNORECASE,
)
_MALFORMED = re.compile(r"parse error|pipeline error|many-to-many matching", re.IGNORECASE)
_TIMED_OUT = re.compile(
    r"(query|request) timed out|deadline ?exceeded|timeout exceeded|maxQueryDuration", re.IGNORECASE
)


@dataclass(frozen=True)
class HttpReply:
    status: int
    body: bytes
    retry_after: str = ""
    location: str = ""
    redirected_to: str = ""  # where this came from, if not from where we asked
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # from `post_once`

    @cached_property
    def opening(self) -> str:
        return self.body[:MAX_ERROR_BYTES].decode(errors="replace").strip("\ufeff \t\r\n")

    @cached_property
    def words(self) -> str:
        """Not masked."""
        if self.opening.startswith("<"):
            return "an HTML page"
        with suppress(ValueError, AttributeError, RecursionError):
            fields = json.loads(self.opening)
            return str(fields.get("error") or fields.get("message") or self.opening)
        return self.opening

    @property
    def url_too_long(self) -> bool:
        return self.status in (414, 431)

    @property
    def refuses_query(self) -> bool:
        if self.status in (400, 413, 422) or self.url_too_long:
            return True
        return self.status >= 500 and any(p.search(self.words) for p in (_LIMIT, _MALFORMED))

    @property
    def timed_out(self) -> bool:
        # 524 is Cloudflare's 504.
        said_so = self.status >= 499 and bool(_TIMED_OUT.search(self.words))
        return said_so or self.status in (504, 524)

    @property
    def may_pass(self) -> bool:
        """Whether the same request might succeed in a moment."""
        unwell = self.status >= 500 and self.status not in (501, 505, 511)
        return self.status == 429 or (unwell and not self.refuses_query and not self.timed_out)

    @property
    def from_grafana(self) -> bool:
        marks = ("grafanaBootData", "<title>Grafana", '"messageId"', '{"message":"Not found"')
        return any(mark in self.opening for mark in marks)
