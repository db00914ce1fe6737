"""This package writes GGUF models with random weights, for `doctor`, tests and benchmarks."""
