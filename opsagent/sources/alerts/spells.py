"""The stretches of time in which one alert fired."""

from itertools import pairwise

import numpy as np

from opsagent.domain.evidence import Alert
from opsagent.domain.signals import Floats
from opsagent.util.units import Span


def unbroken(times: Floats, step: float) -> list[slice]:
    """The runs of times that miss no step."""
    breaks = [0, *(np.flatnonzero(np.diff(times) > 1.5 * step) + 1).tolist(), len(times)]
    return [slice(*ends) for ends in pairwise(breaks) if len(times)]


def fired_in(alert: Alert, window: Span) -> bool:
    return window.overlaps(Span(alert.started, alert.ended or window.end))
