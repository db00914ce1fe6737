"""Validates tool schemas, and has the grammar, the parser and the checks of tool calls."""
