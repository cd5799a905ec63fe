"""Formats reports, answers and lists for a terminal, and as Markdown, HTML and JSON."""
