"""Models with random weights that real llama.cpp runs, for `doctor`, tests and benchmarks."""
