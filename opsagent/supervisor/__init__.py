"""Turns a question into a scope and a plan, runs the plan, and sums up."""
