"""This package tests and benchmarks a GPU machine that has no network. See `docs/gpu.md`."""
