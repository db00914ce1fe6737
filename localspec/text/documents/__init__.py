"""Reads documents and folders as text, and finds the passages that fit a question."""
