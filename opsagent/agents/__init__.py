"""The workers that read telemetry, and the writer of the report."""
