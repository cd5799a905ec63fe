"""A small real application under real monitoring, with faults to inject."""
