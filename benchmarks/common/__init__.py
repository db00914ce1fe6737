"""The benchmarks share this code, which starts servers and generates models."""
