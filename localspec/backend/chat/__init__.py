"""Wraps llama.cpp's chat templates, and the parsers that it derives from them."""
