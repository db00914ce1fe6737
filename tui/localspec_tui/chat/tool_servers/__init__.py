"""Where MCP servers are named, and how each is reached."""
