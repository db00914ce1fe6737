"""Trains a head with PyTorch, on CUDA, MPS or the CPU."""
