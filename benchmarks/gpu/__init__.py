"""A check of a GPU that needs no network. `docs/gpu.md` describes it."""
