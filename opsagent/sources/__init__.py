"""Where telemetry comes from: Prometheus, Loki and files."""
