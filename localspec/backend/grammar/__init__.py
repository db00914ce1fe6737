"""Enforces grammars in a sandboxed child process."""
