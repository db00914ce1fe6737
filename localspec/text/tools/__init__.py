"""Tool schemas, and the grammar and parser of tool calls."""
