"""From evidence to a verdict and suspects. `diagnose` runs the stages in order."""
