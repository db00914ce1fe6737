"""These benchmarks measure the speed and the accuracy of the CPU kernels."""
