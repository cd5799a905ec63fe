"""A git repository's commits and tags."""
