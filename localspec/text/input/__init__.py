"""Turns messages into a tokenized prompt."""
