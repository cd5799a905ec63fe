"""Views of a report."""
