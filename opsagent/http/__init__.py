"""The HTTP client that every source and destination uses."""
