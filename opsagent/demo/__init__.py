"""A simulated shop. It only produces telemetry, and knows nothing of the diagnosis."""
