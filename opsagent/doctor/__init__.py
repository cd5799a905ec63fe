"""Shows what the sources hold, what is missing from them, and whether the model answers."""
