"""Which service a name stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Place:
    """Inside a run a service goes by its plain name, or by `shop/checkout` if it has a namesake."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)  # tenant, cluster, namespace
