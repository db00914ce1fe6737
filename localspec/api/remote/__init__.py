"""The client of the user's own server. It imports neither NumPy nor llama.cpp."""
