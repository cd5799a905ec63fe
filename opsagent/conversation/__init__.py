"""`ask` and `chat`: a router, four roles with separate contexts, and a plain supervisor."""
