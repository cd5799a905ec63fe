"""Finds the cause of an incident in metrics and logs."""

__version__ = "0.1.0"
