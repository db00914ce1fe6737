"""Reads what a GGUF file says about its model."""
