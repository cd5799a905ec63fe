"""General helpers for threads, text and units."""
