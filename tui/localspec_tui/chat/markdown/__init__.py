"""Draws Markdown as lines of styled text."""
