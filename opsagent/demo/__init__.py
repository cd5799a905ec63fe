"""A simulated shop. It makes telemetry and nothing else."""
