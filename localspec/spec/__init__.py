"""Speculative decoding: which tokens to draft, and which of them to accept."""
