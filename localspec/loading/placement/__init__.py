"""Decides which layers go on which device, and what KV cache each model gets."""
