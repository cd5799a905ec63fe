"""The changes that Prometheus shows with nothing configured."""
