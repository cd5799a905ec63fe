"""Imports the tests' servers for scripts that do not have the checkout on their path."""

import sys

from processes import ROOT

sys.path.append(str(ROOT))

from tests.support import servers, stand_ins

__all__ = ["servers", "stand_ins"]
