"""Turns a diagnosis into the report."""
