"""Exported telemetry, read as streams."""
