"""Hides credentials and personal data in text as it enters the program.

Text enters from sources (`sources/masked.py`), plugins (`agents/plugin_guard.py`), a model
(`llm/session.py`), runbooks, skills, recordings, the store (`store/masked.py`) and the user.
Errors and gaps quote such text, so they are masked where they are collected: in `Context`, in the
report's builder, and where a command or the server shows an error. Other code need not mask.

A secret is found by its position (`assignments.py` and `structures.py`, with the names of
`names.py`) or by its look (`looks.py`). `masker.py` replaces what they find.
"""

from opsagent.masking.masker import Masker, map_strings

__all__ = ["Masker", "map_strings"]
