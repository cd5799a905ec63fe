"""Each role has its own prompt, tools, skills and memory."""
