"""Turns evidence into a verdict and ranked suspects. Start reading at diagnose.py."""
