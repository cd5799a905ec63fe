"""Keeps what the sources answered in one run, and answers from that later."""
