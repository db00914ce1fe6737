"""Finds, fetches, builds and pairs GGUF models. Internal: programs import `localspec`."""
