"""The MCP server: a way into `app/` for an engineer's own agent."""
