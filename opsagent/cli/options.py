"""The choices that flags offer. Kept light, as --help imports it."""

from enum import StrEnum


class Format(StrEnum):
    TERMINAL = "terminal"
    JSON = "json"
    MARKDOWN = "markdown"


class FailOn(StrEnum):
    INCIDENT = "incident"
    INCONCLUSIVE = "inconclusive"
    DEGRADED = "degraded"
