"""The KV cache manager, and the prompt caches in main memory and on disk."""
