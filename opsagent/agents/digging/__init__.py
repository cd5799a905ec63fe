"""A worker's follow-up with a model: one tool loop, shared by all workers."""
