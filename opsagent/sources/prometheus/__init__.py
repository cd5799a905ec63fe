"""Metrics from Prometheus, or a server with its API."""
