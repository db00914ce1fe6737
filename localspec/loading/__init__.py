"""Chooses a target's drafts, plans where their layers and KV caches go, and loads them."""
