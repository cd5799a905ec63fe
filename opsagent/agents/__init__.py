"""The agents that read telemetry, and the code that loads, guards and prompts them."""
