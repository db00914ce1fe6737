"""These programs measure the figures in `docs/performance.md`.

Run one from the root of a clone, as in `python -m benchmarks.serving.race --help`.
"""
