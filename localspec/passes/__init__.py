"""The protocol of a model's context, which llama.cpp and recordings both meet."""
