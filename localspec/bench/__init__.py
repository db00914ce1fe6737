"""This package is the race runner behind `localspec bench` and the serving benchmarks."""
