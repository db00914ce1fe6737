"""Bindings of `csrc/step/`, which does the parts of a step that are too slow in Python."""
