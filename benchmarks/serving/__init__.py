"""These benchmarks race localspec against llama-server, both through their HTTP servers."""
