"""Why a report did not arrive, and whether to try again."""

from opsagent.errors import OutputError


class PublishError(OutputError):
    def __init__(
        self, problem: str, fix: str = "", *, may_pass: bool = False, wait: float = 0.0
    ) -> None:
        super().__init__(problem, fix)
        self.may_pass = may_pass  # a later try is safe, and may work
        self.wait = wait  # seconds before which one is unlikely to


class DeliveryUnknownError(PublishError):
    """The request left, and may or may not have been acted on."""
