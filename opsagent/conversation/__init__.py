"""`ask` and `chat`: a router, and roles that each have their own memory and tools."""
