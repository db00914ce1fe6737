"""Sequences in the KV cache, and saved copies of them."""
