"""Helpers that know nothing of incidents: threads, text and units."""
