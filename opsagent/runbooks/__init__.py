"""Indexes and searches a team's runbooks."""
