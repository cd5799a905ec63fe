"""The user's runbooks, split by heading and indexed."""
