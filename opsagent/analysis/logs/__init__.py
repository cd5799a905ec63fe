"""Turns log lines into levels, events and message templates."""
