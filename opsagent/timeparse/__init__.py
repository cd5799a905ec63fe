"""Reads times from flags and from questions in English or Chinese."""
