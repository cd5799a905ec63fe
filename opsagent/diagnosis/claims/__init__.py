"""Checks a sentence from a model against the evidence that it cites."""
