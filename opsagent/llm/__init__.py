"""Talks to any OpenAI-compatible server. Only `transport` imports the `openai` package."""
