"""The `[server]` table, for `opsagent serve`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from opsagent.errors import UsageError
from opsagent.settings.credentials import read_token
from opsagent.settings.values import Address, HeaderSecret


class ServeSettings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    token: HeaderSecret | None = None
    token_file: Path | None = None
    public_url: Address | None = None
    publish: tuple[Literal["slack", "jira", "webhook"], ...] = ()

    def read_token(self) -> str | None:
        """Only `serve` calls this, so other commands need no access to the file."""
        token = self.token.get_secret_value() if self.token else ""
        if token and self.token_file:
            raise UsageError("server has both token and token_file.", "Keep one.")
        if self.token_file:
            return read_token(str(self.token_file), "server.token_file")
        return token or None
