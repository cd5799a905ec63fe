"""Imports the tests' servers for scripts that do not have the checkout on their path."""

import sys

from processes import ROOT

sys.path.append(str(ROOT))

from tests.support import control_plane, servers, stand_ins

__all__ = ["control_plane", "servers", "stand_ins"]
