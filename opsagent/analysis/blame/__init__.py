"""Where a fault lies when it is not in plain sight. Reads signals, never agents or sources."""
