"""Converts between text and tokens: prompts in `input/`, replies in `output/`, and `tools/`."""
