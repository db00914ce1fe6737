"""Loads llama.cpp, and calls the parts of ggml that belong to no model."""
