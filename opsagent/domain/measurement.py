"""What the query role measured."""

from opsagent.domain.model import Model


class Measurement(Model):
    query: str
