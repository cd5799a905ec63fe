"""Pure functions that analyse metric series, log lines and service names."""
