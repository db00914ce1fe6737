"""Trains a draft head for a model, on text that the model writes. `docs/distill.md` explains it.

PyTorch is imported only by the folder `training`, which runs only in a child process.
"""
