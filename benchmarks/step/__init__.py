"""Benchmarks of a step: its time outside llama.cpp, and the planner on recordings."""
