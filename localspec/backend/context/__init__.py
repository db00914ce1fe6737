"""llama.cpp contexts, which run the forward passes."""
